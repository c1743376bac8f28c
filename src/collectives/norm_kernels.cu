#include "collectives/cuda_kernels.hpp"
#include "collectives/kernel/cuda_block.cuh"
#include "collectives/kernel/fused_packet.hpp"
#include "collectives/kernel/fused_two_shot.hpp"
#include "collectives/launcher.hpp"

namespace ub::detail {
namespace {

static_assert(cuda_wide_threads == least_workers * worker_lanes);

template <class Format, class Unrolled>
__global__ void __launch_bounds__(cuda_wide_threads, cuda_blocks_per_multiprocessor)
    packet_norm(const __grid_constant__ Call call) {
  __shared__ BlockScratch scratch;
  CudaBlock<cuda_wide_threads, 1> block(scratch, call.team.rank);
  norm_by_packets<Format, Unrolled>(block, call);
}

template <class Format, class Unrolled>
__global__ void __launch_bounds__(cuda_wide_threads, cuda_blocks_per_multiprocessor)
    two_shot_norm(const __grid_constant__ Call call) {
  __shared__ BlockScratch scratch;
  CudaBlock<cuda_wide_threads, 1> block(scratch, call.team.rank);
  norm_in_two_shots<Format, Unrolled>(block, call);
}

/// Each is unrolled as far as a thread's registers go.
template <class Format>
auto* kernel_for(Algorithm algorithm, int world_size) {
  if (algorithm == Algorithm::packet) {
    if (world_size <= 2) return packet_norm<Format, Unrolling<2, 2, 2>>;
    if (world_size <= 4) return packet_norm<Format, Unrolling<1, 4, 4>>;
    return packet_norm<Format, Unrolling<1, 8, max_ranks>>;
  }
  if (world_size <= 2) return two_shot_norm<Format, Unrolling<4, 2, 2>>;
  if (world_size <= 4) return two_shot_norm<Format, Unrolling<2, 4, 4>>;
  return two_shot_norm<Format, Unrolling<1, 8, max_ranks>>;
}

}  // namespace

CudaKernel norm_kernel(Algorithm algorithm, DataType type, int world_size) {
  return with_norm_format(type, [&]<class Format>(Format /*format*/) {
    return CudaKernel{reinterpret_cast<const void*>(kernel_for<Format>(algorithm, world_size)),
                      cuda_wide_threads};
  });
}

}  // namespace ub::detail
