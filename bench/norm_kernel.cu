#include "norm_kernel.hpp"

#include "norm_rows.cuh"

namespace ub::bench {
namespace {

using detail::divide_up;
using Kernel = void (*)(NormJob);

template <class Type, Quantization Kind>
Kernel kernel_for(unsigned depth) {
  if (depth == 8) return norm_rows<Type, Kind, 8>;
  if (depth == 4) return norm_rows<Type, Kind, 4>;
  return depth == 2 ? norm_rows<Type, Kind, 2> : norm_rows<Type, Kind, 1>;
}

template <class Type>
Kernel kernel_for(Quantization kind, unsigned depth) {
  switch (kind) {
    case Quantization::fp8_static:
      return kernel_for<Type, Quantization::fp8_static>(depth);
    case Quantization::fp8_per_token:
      return kernel_for<Type, Quantization::fp8_per_token>(depth);
    case Quantization::fp8_per_group:
      return kernel_for<Type, Quantization::fp8_per_group>(depth);
    case Quantization::nvfp4:
      return kernel_for<Type, Quantization::nvfp4>(depth);
    default:
      return kernel_for<Type, Quantization::none>(depth);
  }
}

Kernel kernel_for(const RmsNormArguments& arguments, unsigned depth) {
  if (arguments.type == DataType::f32) return kernel_for<Float>(arguments.quantization, depth);
  if (arguments.type == DataType::f16) return kernel_for<Half>(arguments.quantization, depth);
  return kernel_for<Bfloat16>(arguments.quantization, depth);
}

/// Few rows finish soonest when each is spread over many threads. Many rows move more with small
/// blocks, since an SM then has some that load while others reduce.
unsigned depth_for(std::size_t rows, unsigned vectors) {
  const unsigned threads = rows <= 128 ? most_threads : most_threads / 2;
  if (vectors <= threads) return 1;
  if (vectors <= 2 * threads) return 2;
  return vectors <= 4 * most_threads ? 4 : 8;
}

}  // namespace

cudaError_t launch_norm(const RmsNormArguments& arguments, cudaStream_t stream) {
  static const bool starts_early = [] {
    cudaFuncAttributes attributes{};
    return cudaFuncGetAttributes(&attributes, norm_rows<Float, Quantization::none, 1>) ==
               cudaSuccess &&
           attributes.ptxVersion >= 90;
  }();
  const auto hidden = static_cast<unsigned>(arguments.hidden);
  const unsigned vectors = hidden / (arguments.type == DataType::f32 ? 4 : 8);
  const unsigned depth = depth_for(arguments.rows, vectors);
  const unsigned threads = detail::round_up(divide_up(vectors, depth), warp);
  auto blocks = static_cast<unsigned>(arguments.rows);
  if (arguments.scale_layout == ScaleLayout::swizzled && blocks % tile_rows != 0) {
    blocks += divide_up(divide_up(hidden, 64U) * tile_rows, threads);
  }
  cudaLaunchAttribute dependent_launch{};
  dependent_launch.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  dependent_launch.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{blocks, threads,           0,
                                  stream, &dependent_launch, starts_early ? 1U : 0U};
  return cudaLaunchKernelEx(&config, kernel_for(arguments, depth),
                            NormJob{arguments, vectors, 1.0F / static_cast<float>(hidden)});
}

}  // namespace ub::bench
