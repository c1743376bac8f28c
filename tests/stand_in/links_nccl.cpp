// A library that links NCCL, as PyTorch's does.

#include <array>
#include <cstdio>

#include "mock/nccl.hpp"

namespace ub::test {

/// Adds 1 and 2 over two ranks.
extern "C" void print_sum() {
  std::array<ncclComm*, 2> comms{};
  std::array<float, 2> values{1, 2};
  ncclCommInitAll(comms.data(), 2, nullptr);
  ncclGroupStart();
  for (const int rank : {0, 1})
    ncclAllReduce(&values[rank], &values[rank], 1, f32, sum, comms[rank], nullptr);
  ncclGroupEnd();
  std::printf("the sum is %g, and NCCL had %d calls\n", values[0], calls_of("AllReduce"));
}

}  // namespace ub::test
