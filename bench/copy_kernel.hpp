#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace ub::bench {

/// A copy between 16-byte-aligned buffers, launched as the library's kernels are. At small sizes it
/// beats cudaMemcpyAsync, and so makes the more honest floor.
cudaError_t launch_copy(void* to, const void* from, std::size_t bytes, cudaStream_t stream);

/// One block, launched in the ordinary way.
cudaError_t launch_small_kernel(cudaStream_t stream);

}  // namespace ub::bench
