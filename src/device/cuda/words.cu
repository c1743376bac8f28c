#include "device/cuda/words.hpp"

#include <algorithm>
#include <cstring>
#include <cuda/atomic>

namespace ub::detail {
namespace {

__global__ void access_words(WordAccess* words, bool store) {
  WordAccess& word = words[threadIdx.x];
  const cuda::atomic_ref<std::uint64_t, cuda::thread_scope_system> target(*word.address);
  if (store) {
    target.store(word.value, cuda::memory_order_relaxed);
  } else {
    word.value = target.load(cuda::memory_order_relaxed);
  }
}

__global__ void add_to_word(std::uint64_t* word, std::uint64_t value) {
  cuda::atomic_ref<std::uint64_t, cuda::thread_scope_system>(*word).fetch_add(value);
  __threadfence_system();
}

/// As many as a kernel's parameters have room for.
struct Words {
  static constexpr std::size_t most = 500;
  std::uint64_t at[most];
};

__global__ void store_words(std::uint64_t* to, const __grid_constant__ Words words) {
  to[threadIdx.x] = words.at[threadIdx.x];
}

cudaLaunchConfig_t one_block(int threads, cudaStream_t stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = 1;
  config.blockDim = threads;
  config.stream = stream;
  return config;
}

}  // namespace

cudaError_t load_word_kernels() {
  cudaFuncAttributes attributes{};
  cudaError_t result = cudaFuncGetAttributes(&attributes, access_words);
  if (result == cudaSuccess) result = cudaFuncGetAttributes(&attributes, add_to_word);
  return result != cudaSuccess ? result : cudaFuncGetAttributes(&attributes, store_words);
}

cudaError_t launch_word_accesses(WordAccess* words, int count, bool store, cudaStream_t stream) {
  const cudaLaunchConfig_t config = one_block(count, stream);
  return cudaLaunchKernelEx(&config, access_words, words, store);
}

cudaError_t launch_word_addition(std::uint64_t* word, std::uint64_t value, cudaStream_t stream) {
  const cudaLaunchConfig_t config = one_block(1, stream);
  return cudaLaunchKernelEx(&config, add_to_word, word, value);
}

cudaError_t launch_word_stores(std::uint64_t* to, const std::byte* from, std::size_t count,
                               cudaStream_t stream) {
  cudaError_t result = cudaSuccess;
  for (std::size_t first = 0; first < count && result == cudaSuccess; first += Words::most) {
    const std::size_t some = std::min(count - first, std::size_t{Words::most});
    Words words{};
    std::memcpy(words.at, from + first * sizeof *to, some * sizeof *to);
    const cudaLaunchConfig_t config = one_block(static_cast<int>(some), stream);
    result = cudaLaunchKernelEx(&config, store_words, to + first, words);
  }
  return result;
}

}  // namespace ub::detail
