#include "device/cuda/words.hpp"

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

}  // namespace

cudaError_t load_word_kernels() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, access_words);
}

cudaError_t launch_word_accesses(WordAccess* words, int count, bool store, cudaStream_t stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = 1;
  config.blockDim = count;
  config.stream = stream;
  return cudaLaunchKernelEx(&config, access_words, words, store);
}

}  // namespace ub::detail
