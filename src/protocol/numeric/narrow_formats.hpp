#pragma once

// The formats of 8 and 4 bits. All round to nearest even, and saturate.

#include "protocol/numeric/formats.hpp"

#if __CUDA_ARCH__ >= 890
#include <cuda_fp8.h>
#endif

namespace ub::detail {

/// As integers these order as their floats do, with NaN above all.
UB_DEVICE std::uint32_t magnitude_of(float value) {
  return bits_as<std::uint32_t>(value) & 0x7fffffff;
}

/// The bits of the largest magnitude, or of a NaN if there is one.
template <int Count>
UB_DEVICE std::uint32_t largest_magnitude(const float* values) {
#if __CUDA_ARCH__ >= 800
  float largest = 0;
  UB_UNROLL
  for (int i = 0; i < Count; ++i) largest = max_or_nan(largest, fabsf(values[i]));
  return bits_as<std::uint32_t>(largest);
#else
  std::uint32_t largest = 0;
  UB_UNROLL
  for (int i = 0; i < Count; ++i) largest = most(largest, magnitude_of(values[i]));
  return largest;
#endif
}

/// The code of a magnitude, which is cut off at `Largest`.
template <std::uint32_t FractionBits, std::uint32_t Bias, std::uint32_t Largest>
UB_DEVICE std::uint32_t narrow_magnitude(std::uint32_t magnitude) {
  constexpr std::uint32_t shift = 23 - FractionBits;
  // Floats just above this lie as far apart as the format's subnormals, so adding it rounds.
  constexpr std::uint32_t offset = (127 + 24 - Bias - FractionBits) << 23;
  const std::uint32_t bits = least(magnitude, Largest);
  const std::uint32_t normal =
      (bits - ((127 - Bias) << 23) + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
  const std::uint32_t subnormal =
      bits_as<std::uint32_t>(bits_as<float>(bits) + bits_as<float>(offset)) - offset;
  return select_bits(bits < (128 - Bias) << 23, subnormal, normal);
}

struct E4M3 {
  static constexpr float largest = 448;
  static constexpr std::uint32_t nan = 0x7f;

#if __CUDA_ARCH__ >= 890
  UB_DEVICE static std::uint32_t encode_pair(float low, float high) {
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
  }
  UB_DEVICE static std::uint32_t encode(float value) { return encode_pair(value, 0); }
#else
  UB_DEVICE static std::uint32_t encode(float value) {
    const std::uint32_t magnitude = magnitude_of(value);
    const std::uint32_t sign = bits_as<std::uint32_t>(value) >> 31 << 7;
    return select_bits(magnitude > 0x7f800000, nan,
                       sign | narrow_magnitude<3, 7, 0x43e00000>(magnitude));
  }
  UB_DEVICE static std::uint32_t encode_pair(float low, float high) {
    return encode(low) | encode(high) << 8;
  }
#endif

  /// For a code below `nan`.
  UB_DEVICE static float decode(std::uint32_t code) {
    return code < 8 ? static_cast<float>(code) * 0x1p-9F
                    : bits_as<float>((code + (120 << 3)) << 20);
  }
};

/// These two are for reductions, as the formats of protocol/numeric/formats.hpp are.
struct F8E4M3 : FormatBase<std::uint8_t, float> {
  UB_DEVICE static float decode(Bits bits) {
    const std::uint32_t code = bits & 0x7fU;
    const auto magnitude = bits_as<std::uint32_t>(E4M3::decode(code));
    return bits_as<float>((bits & 0x80U) << 24 | select_bits(code == nan, F32::nan, magnitude));
  }
  UB_DEVICE static Bits encode(float value) { return static_cast<Bits>(E4M3::encode(value)); }
};

/// It is the upper half of an f16. Only an infinite value gives its infinity.
struct F8E5M2 : FormatBase<std::uint8_t, float> {
  UB_DEVICE static float decode(Bits bits) {
    return F16::decode(static_cast<F16::Bits>(bits << 8));
  }
  UB_DEVICE static Bits encode(float value) {
    const std::uint32_t magnitude = magnitude_of(value);
    const std::uint32_t code =
        select_bits(magnitude == 0x7f800000, 0x7c, narrow_magnitude<2, 15, 0x47600000>(magnitude));
    const std::uint32_t sign = bits_as<std::uint32_t>(value) >> 31 << 7;
    return static_cast<Bits>(select_bits(magnitude > 0x7f800000, nan, sign | code));
  }
};

/// It has no NaN.
struct E2M1 {
  static constexpr float largest = 6;

  UB_DEVICE static std::uint32_t encode(float value) {
    return bits_as<std::uint32_t>(value) >> 31 << 3 |
           narrow_magnitude<1, 1, 0x40c00000>(magnitude_of(value));
  }
};

}  // namespace ub::detail
