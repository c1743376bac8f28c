#include "copy_kernel.hpp"

namespace ub::bench {
namespace {

constexpr unsigned threads = 256;
constexpr unsigned depth = 4;

__global__ void copy(uint4* __restrict__ to, const uint4* __restrict__ from, std::size_t bytes) {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
  const std::size_t count = bytes / sizeof(uint4);
  const std::size_t first = std::size_t{blockIdx.x} * threads * depth + threadIdx.x;
  uint4 held[depth] = {};
  for (std::size_t i = 0; i < depth; ++i) {
    if (first + i * threads < count) held[i] = from[first + i * threads];
  }
  for (std::size_t i = 0; i < depth; ++i) {
    if (first + i * threads < count) to[first + i * threads] = held[i];
  }
  if (blockIdx.x == 0 && threadIdx.x < bytes % sizeof(uint4)) {
    reinterpret_cast<char*>(to + count)[threadIdx.x] =
        reinterpret_cast<const char*>(from + count)[threadIdx.x];
  }
}

__device__ unsigned counts[threads];

__global__ void count_up() { ++counts[threadIdx.x]; }

}  // namespace

cudaError_t launch_small_kernel(cudaStream_t stream) {
  count_up<<<1, threads, 0, stream>>>();
  return cudaGetLastError();
}

cudaError_t launch_copy(void* to, const void* from, std::size_t bytes, cudaStream_t stream) {
  static const bool starts_early = [] {
    cudaFuncAttributes attributes{};
    return cudaFuncGetAttributes(&attributes, copy) == cudaSuccess && attributes.ptxVersion >= 90;
  }();
  cudaLaunchAttribute dependent_launch{};
  dependent_launch.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  dependent_launch.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      static_cast<unsigned>(bytes / (sizeof(uint4) * threads * depth) + 1),
      threads,
      0,
      stream,
      &dependent_launch,
      starts_early ? 1U : 0U};
  return cudaLaunchKernelEx(&config, copy, static_cast<uint4*>(to), static_cast<const uint4*>(from),
                            bytes);
}

}  // namespace ub::bench
