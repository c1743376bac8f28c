#include "collectives/cuda_kernels.hpp"
#include "collectives/kernel/cuda_block.cuh"
#include "collectives/kernel/packet.hpp"
#include "collectives/kernel/two_shot.hpp"
#include "collectives/launcher.hpp"

namespace ub::detail {
namespace {

template <class Format, bool IsSum, int Batch>
__global__ void __launch_bounds__(cuda_packet_threads, cuda_blocks_per_multiprocessor)
    packet_reduce(const __grid_constant__ Call call) {
  __shared__ BlockScratch scratch;
  CudaBlock<cuda_packet_threads, Batch> block(scratch, call.team.rank);
  reduce_by_packets<Batch>(block, call,
                           Reduction<Format>{{}, IsSum ? ReduceOp::sum : call.op, call.team.size});
}

template <class Format, bool IsSum, int Batch>
__global__ void __launch_bounds__(cuda_wide_threads, cuda_blocks_per_multiprocessor)
    two_shot_reduce(const __grid_constant__ Call call) {
  __shared__ BlockScratch scratch;
  CudaBlock<cuda_wide_threads, Batch> block(scratch, call.team.rank);
  reduce_in_two_shots(block, call,
                      Reduction<Format>{{}, IsSum ? ReduceOp::sum : call.op, call.team.size});
}

template <class Format, bool IsSum, int Batch>
CudaKernel kernel_for(Algorithm algorithm) {
  if (algorithm == Algorithm::two_shot) {
    return {reinterpret_cast<const void*>(two_shot_reduce<Format, IsSum, Batch>),
            cuda_wide_threads};
  }
  // A thread has registers for the cells of 8 ranks, and takes more in two turns.
  return {reinterpret_cast<const void*>(packet_reduce<Format, IsSum, least(Batch, 8)>),
          cuda_packet_threads};
}

}  // namespace

// To keep the build short, the ops other than sum share their kernels, for fewer world sizes.
CudaKernel reduce_kernel(Algorithm algorithm, DataType type, ReduceOp op, int world_size) {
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
