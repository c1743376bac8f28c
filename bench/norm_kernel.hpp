#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include <userbuffers/rms_norm.hpp>

namespace ub::bench {

constexpr bool norm_takes_rows_of(std::size_t bytes) {
  return bytes % 16 == 0 && bytes <= 64 << 10;
}

/// What an engine runs after an all-reduce that is not fused: the residual, the norm and the
/// quantisation in one kernel, with `input` as the sum. It needs 16-byte-aligned buffers, a whole
/// residual, a `residual_out` and weights of the data's type. It writes either `output` or
/// `quantized`, and ignores `bias`, `one_plus_weight` and `power_of_two_scales`.
cudaError_t launch_norm(const RmsNormArguments& arguments, cudaStream_t stream);

}  // namespace ub::bench
