#include "collectives/cuda_kernels.hpp"

#include "collectives/kernel/cuda_block.cuh"
#include "collectives/kernel/packet.hpp"
#include "collectives/launcher.hpp"

namespace ub::detail {
namespace {

template <Algorithm Chosen, class Format, bool IsSum, int Batch>
__global__ void __launch_bounds__(cuda_block_threads(Chosen), cuda_blocks_per_multiprocessor)
    all_reduce(const __grid_constant__ Call call) {
  __shared__ BlockScratch scratch;
  CudaBlock<cuda_block_threads(Chosen), Batch> block(scratch, call.team.rank);
  const Reduction<Format> reduction{{}, IsSum ? ReduceOp::sum : call.op, call.team.size};
  if constexpr (Chosen == Algorithm::packet) {
    all_reduce_by_packets<Batch>(block, call, reduction);
  } else {
    all_reduce_in_two_shots(block, call, reduction);
  }
}

template <class Format, bool IsSum, int Batch>
const void* kernel_for(Algorithm algorithm) {
  // A thread has registers for the cells of 8 ranks, and takes more in two turns.
  return reinterpret_cast<const void*>(
      algorithm == Algorithm::packet ? all_reduce<Algorithm::packet, Format, IsSum, least(Batch, 8)>
                                     : all_reduce<Algorithm::two_shot, Format, IsSum, Batch>);
}

}  // namespace

// To keep the build short, the ops other than sum share their kernels, for fewer world sizes.
const void* all_reduce_kernel(Algorithm algorithm, DataType type, ReduceOp op, int world_size) {
  return with_format(type, [&]<class Format>(Format /*format*/) {
    if (op != ReduceOp::sum) {
      return world_size <= 4 ? kernel_for<Format, false, 4>(algorithm)
                             : kernel_for<Format, false, 16>(algorithm);
    }
    if (world_size <= 2) return kernel_for<Format, true, 2>(algorithm);
    if (world_size <= 4) return kernel_for<Format, true, 4>(algorithm);
    if (world_size <= 8) return kernel_for<Format, true, 8>(algorithm);
    return kernel_for<Format, true, 16>(algorithm);
  });
}

}  // namespace ub::detail
