#pragma once

#include <userbuffers/allocator.hpp>

namespace ub::test {

/// By thrust::reduce over a thrust::device_vector, both on `allocator`.
int sum_of_ones(Allocator& allocator, int count);

}  // namespace ub::test
