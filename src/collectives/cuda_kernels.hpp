#pragma once

#include "collectives/kernel/call.hpp"

namespace ub::detail {

/// Its parameter is a Call, and across nodes a Crossing too.
struct CudaKernel {
  const void* function;
  int threads;
};

// Each has a file of its own, so that they compile side by side.
/// For all-reduce and reduce-scatter.
CudaKernel reduce_kernel(Algorithm algorithm, DataType type, ReduceOp op, int world_size);
/// For all-gather, broadcast and barrier.
CudaKernel gather_kernel(Algorithm algorithm, int world_size);
CudaKernel norm_kernel(Algorithm algorithm, DataType type, int world_size, bool is_aligned);
CudaKernel crossing_kernel(DataType type);

}  // namespace ub::detail
