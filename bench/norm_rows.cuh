#pragma once

// One block norms one row, which it holds in registers. Each thread has `Depth` vectors of it.
// Vectors have 32-bit indices, which saves registers and reaches 64 GiB.

#include <userbuffers/rms_norm.hpp>

#include "base/arithmetic.hpp"
#include "norm_formats.cuh"

namespace ub::bench {

inline constexpr unsigned warp = 32;
inline constexpr unsigned most_threads = 512;
inline constexpr unsigned tile_rows = 128;

struct NormJob {
  RmsNormArguments arguments;
  unsigned vectors;  ///< In a row.
  float inverse_hidden;
};

template <unsigned Lanes>
__device__ float sum_of_lanes(float value) {
#pragma unroll
  for (int step = Lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(~0U, value, step);
  return value;
}

template <unsigned Lanes>
__device__ float largest_of_lanes(float value) {
#pragma unroll
  for (int step = Lanes / 2; step > 0; step /= 2) {
    value = fmaxf(value, __shfl_xor_sync(~0U, value, step));
  }
  return value;
}

/// Every thread gets the block's sum of `squares` and, if asked, its largest `largest`.
template <bool WithLargest>
__device__ void reduce_block(float& squares, float& largest) {
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): shared memory is not initialised
  __shared__ float2 of_warps[most_threads / warp];
  const unsigned lane = threadIdx.x % warp;
  const float2 own{sum_of_lanes<warp>(squares), WithLargest ? largest_of_lanes<warp>(largest) : 0};
  if (lane == 0) of_warps[threadIdx.x / warp] = own;
  __syncthreads();
  const float2 other = lane < blockDim.x / warp ? of_warps[lane] : float2{};
  squares = sum_of_lanes<warp>(other.x);
  if (WithLargest) largest = largest_of_lanes<warp>(other.y);
}

__device__ inline float2 times(float2 pair, float factor) {
  return {pair.x * factor, pair.y * factor};
}

template <int Size>
__device__ float largest_of(const float2 (&pairs)[Size]) {
  float largest = 0;
#pragma unroll
  for (const float2 pair : pairs) largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
  return largest;
}

__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

/// For the blocks past the last row, which zero the rest of the last row of tiles. A thread has
/// one word, which is a row's four scales in a tile.
__device__ inline void pad_rows(const RmsNormArguments& arguments) {
  const unsigned words =
      detail::divide_up(static_cast<unsigned>(arguments.hidden), 64U) * tile_rows;
  const auto word = static_cast<unsigned>(blockIdx.x - arguments.rows) * blockDim.x + threadIdx.x;
  const unsigned row = word % tile_rows / 4 + word % 4 * 32;
  wait_for_previous_kernel();
  if (word < words && row >= arguments.rows % tile_rows) {
    static_cast<std::uint32_t*>(arguments.scales)[arguments.rows / tile_rows * words + word] = 0;
  }
}

template <Quantization Kind>
__device__ std::size_t scale_index(const RmsNormArguments& arguments, unsigned group) {
  const unsigned row = blockIdx.x;
  const auto groups =
      static_cast<unsigned>(arguments.hidden) / (Kind == Quantization::nvfp4 ? 16 : 128);
  if (arguments.scale_layout == ScaleLayout::row_major) return std::size_t{row} * groups + group;
  if (Kind == Quantization::fp8_per_group) return group * arguments.rows + row;
  const std::size_t tile = row / tile_rows * detail::divide_up(groups, 4U) + group / 4;
  return tile * 512 + (row % 32 * 16 + row % tile_rows / 32 * 4 + group % 4);
}

/// Quantises and stores one vector. Every lane calls it, since groups span lanes. `factor` is the
/// global scale for NVFP4, and the inverse of the scale where a row has only one.
template <Quantization Kind, int Size>
__device__ void quantize(const NormJob& job, unsigned column, const float2 (&normed)[Size],
                         float factor) {
  const RmsNormArguments& arguments = job.arguments;
  const bool is_inside = column < job.vectors;
  if constexpr (Kind == Quantization::fp8_per_group) {
    constexpr unsigned lanes = 128 / (2 * Size);
    const float scale = fmaxf(largest_of_lanes<lanes>(largest_of(normed)) * (1.0F / 448), 1e-10F);
    factor = __fdividef(1, scale);
    if (is_inside && column % lanes == 0) {
      static_cast<float*>(arguments.scales)[scale_index<Kind>(arguments, column / lanes)] = scale;
    }
  } else if constexpr (Kind == Quantization::nvfp4) {
    constexpr unsigned lanes = 16 / (2 * Size);
    const std::uint32_t scale =
        to_e4m3({largest_of_lanes<lanes>(largest_of(normed)) * (factor * (1.0F / 6)), 0});
    factor = scale == 0 ? 0 : __fdividef(factor, from_e4m3(scale));
    if (is_inside && column % lanes == 0) {
      static_cast<std::uint8_t*>(arguments.scales)[scale_index<Kind>(arguments, column / lanes)] =
          scale;
    }
  }
  constexpr int pair_bits = Kind == Quantization::nvfp4 ? 8 : 16;
  using Codes = Unsigned<Size * pair_bits / 8>;
  Codes codes = 0;
#pragma unroll
  for (int i = 0; i < Size; ++i) {
    const float2 scaled = times(normed[i], factor);
    codes |= static_cast<Codes>(Kind == Quantization::nvfp4 ? to_e2m1(scaled) : to_e4m3(scaled))
             << i * pair_bits;
  }
  if (is_inside) {
    static_cast<Codes*>(arguments.quantized)[blockIdx.x * job.vectors + column] = codes;
  }
}

/// Stores the new residual, keeps its product with the weight, and returns its sum of squares.
/// Columns past the row's end hold zeros.
template <class Type, int Depth>
__device__ float add_residual(const NormJob& job, float2 (&weighted)[Depth][Vector<Type>::size]) {
  // As many loads are in flight as the registers hold.
  constexpr int batch = Depth < 4 ? Depth : 4;
  const RmsNormArguments& arguments = job.arguments;
  const unsigned start = blockIdx.x * job.vectors;
  float2 squares{};
#pragma unroll
  for (int first = 0; first < Depth; first += batch) {
    const auto load = [&](uint4(&to)[batch], const void* from, unsigned offset) {
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const unsigned column = (first + i) * blockDim.x + threadIdx.x;
        to[i] = column < job.vectors ? static_cast<const uint4*>(from)[offset + column] : uint4{};
      }
    };
    uint4 weights[batch];
    uint4 inputs[batch];
    uint4 residuals[batch];
    load(weights, arguments.weight, 0);  // No kernel writes them.
    if (first == 0) wait_for_previous_kernel();
    load(inputs, arguments.input, start);
    load(residuals, arguments.residual, start);
    if (first == 0) let_next_kernel_start();
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      auto sum = bits_as<Vector<Type>>(inputs[i]);
#pragma unroll
      for (int j = 0; j < Vector<Type>::size; ++j) {
        sum.pairs[j] = Type::add(sum.pairs[j], bits_as<Vector<Type>>(residuals[i]).pairs[j]);
        const float2 value = Type::widen(sum.pairs[j]);
        const float2 weight = Type::widen(bits_as<Vector<Type>>(weights[i]).pairs[j]);
        squares = {fmaf(value.x, value.x, squares.x), fmaf(value.y, value.y, squares.y)};
        weighted[first + i][j] = {value.x * weight.x, value.y * weight.y};
      }
      const unsigned column = (first + i) * blockDim.x + threadIdx.x;
      if (column < job.vectors) {
        static_cast<uint4*>(arguments.residual_out)[start + column] = bits_as<uint4>(sum);
      }
    }
  }
  return squares.x + squares.y;
}

template <class Type, Quantization Kind, int Depth>
__global__ void __launch_bounds__(most_threads, Depth <= 2 ? 3 : 8 / Depth)
    norm_rows(const NormJob job) {
  constexpr int size = Vector<Type>::size;
  constexpr bool per_token = Kind == Quantization::fp8_per_token;
  const RmsNormArguments& arguments = job.arguments;
  if (Kind == Quantization::nvfp4 && blockIdx.x >= arguments.rows) return pad_rows(arguments);

  float factor = 0;
  if (Kind == Quantization::fp8_static || Kind == Quantization::nvfp4)
    factor = *arguments.global_scale;
  float2 values[Depth][size];
  float squares = add_residual<Type>(job, values);
  float largest = 0;
#pragma unroll
  for (int i = 0; i < Depth; ++i) largest = fmaxf(largest, largest_of(values[i]));
  reduce_block<per_token>(squares, largest);
  const float inverse_root = rsqrtf(squares * job.inverse_hidden + arguments.epsilon);

  if constexpr (per_token) {
    // Scaling and rounding keep the order, so the row's amax needs no second reduction.
    largest = Type::widen(Type::narrow({largest * inverse_root, 0})).x;
    factor = fmaxf(largest * (1.0F / 448), 1.0F / (512 * 448));
    if (threadIdx.x == 0) static_cast<float*>(arguments.scales)[blockIdx.x] = factor;
  }
  if (per_token || Kind == Quantization::fp8_static) factor = __fdividef(1, factor);
#pragma unroll
  for (int i = 0; i < Depth; ++i) {
    const unsigned column = i * blockDim.x + threadIdx.x;
    Vector<Type> normed;
#pragma unroll
    for (int j = 0; j < size; ++j) {
      normed.pairs[j] = Type::narrow(times(values[i][j], inverse_root));
      values[i][j] = Type::widen(normed.pairs[j]);
    }
    if constexpr (Kind != Quantization::none) {
      quantize<Kind>(job, column, values[i], factor);
    } else if (column < job.vectors) {
      static_cast<uint4*>(arguments.output)[blockIdx.x * job.vectors + column] =
          bits_as<uint4>(normed);
    }
  }
  if (Kind == Quantization::nvfp4 && arguments.scale_layout == ScaleLayout::swizzled) {
    const unsigned groups = arguments.hidden / 16;
    if (groups + threadIdx.x < detail::round_up(groups, 4U)) {
      static_cast<std::uint8_t*>(
          arguments.scales)[scale_index<Kind>(arguments, groups + threadIdx.x)] = 0;
    }
  }
}

}  // namespace ub::bench
