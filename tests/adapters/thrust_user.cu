#include "adapters/thrust_user.hpp"

#include <userbuffers/thrust.hpp>

#include <thrust/device_vector.h>
#include <thrust/execution_policy.h>
#include <thrust/reduce.h>

namespace ub::test {

int sum_of_ones(Allocator& allocator, int count) {
  const MemoryResource resource(allocator);
  // A vector fills itself on the default stream.
  const thrust::device_vector<int, ThrustAllocator<int>> ones(count, 1,
                                                              ThrustAllocator<int>(resource));
  allocator.synchronize({});
  const ThrustAllocator<char> temporaries(resource, allocator.stream());
  return thrust::reduce(thrust::cuda::par(temporaries).on(allocator.stream().handle()),
                        ones.begin(), ones.end());
}

}  // namespace ub::test
