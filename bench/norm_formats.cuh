#pragma once

// The norm kernel's number formats. It shares none with the library that it is compared with.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace ub::bench {

template <class To, class From>
__device__ __forceinline__ To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
  return to;
}

// Each type works on pairs, which is how the hardware adds and converts the 16-bit ones.

struct Float {
  using Pair = float2;
  static __device__ Pair add(const Pair& a, const Pair& b) { return {a.x + b.x, a.y + b.y}; }
  static __device__ float2 widen(const Pair& pair) { return pair; }
  static __device__ Pair narrow(float2 pair) { return pair; }
};

struct Half {
  using Pair = __half2;
  static __device__ Pair add(const Pair& a, const Pair& b) { return __hadd2(a, b); }
  static __device__ float2 widen(const Pair& pair) { return __half22float2(pair); }
  static __device__ Pair narrow(float2 pair) { return __float22half2_rn(pair); }
};

struct Bfloat16 {
  using Pair = __nv_bfloat162;
  static __device__ Pair add(const Pair& a, const Pair& b) {
#if __CUDA_ARCH__ >= 800
    return __hadd2(a, b);
#else
    return narrow(Float::add(widen(a), widen(b)));
#endif
  }
  static __device__ float2 widen(const Pair& pair) {
    const auto bits = bits_as<std::uint32_t>(pair);
    return {bits_as<float>(bits << 16), bits_as<float>(bits & 0xffff0000)};
  }
  static __device__ Pair narrow(float2 pair) { return __float22bfloat162_rn(pair); }
};

/// One 16-byte access.
template <class Type>
struct Vector {
  static constexpr int size = sizeof(uint4) / sizeof(typename Type::Pair);
  typename Type::Pair pairs[size];
};

/// The nearest even code of a magnitude, in a format whose normal numbers start at `2^Least`.
/// Adding a large power of two leaves the rounded significand in the sum's last bits.
template <int FractionBits, int Least>
__device__ __forceinline__ std::uint32_t round_magnitude(float magnitude) {
  constexpr std::uint32_t least_exponent = 127 + Least;
  const std::uint32_t exponent = max(bits_as<std::uint32_t>(magnitude) >> 23, least_exponent);
  const float sum = magnitude + bits_as<float>((exponent + 23 - FractionBits) << 23);
  return (bits_as<std::uint32_t>(sum) & 0xff) + ((exponent - least_exponent) << FractionBits);
}

/// Two codes, with `x` in the low byte. They saturate.
__device__ __forceinline__ std::uint32_t to_e4m3(float2 pair) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
#else
  // The toolkit's stand-in for the instruction goes through double.
  const auto code = [](float value) {
    return round_magnitude<3, -6>(fminf(fabsf(value), 448)) |
           (bits_as<std::uint32_t>(value) >> 24 & 0x80);
  };
  return code(pair.x) | code(pair.y) << 8;
#endif
}

/// Of a code that is finite and not negative.
__device__ __forceinline__ float from_e4m3(std::uint32_t code) {
  return bits_as<float>(code << 20) * 0x1p120F;
}

/// Two codes, with `x` in the low half of the byte. They saturate.
__device__ __forceinline__ std::uint32_t to_e2m1(float2 pair) {
  const auto code = [](float value) {
    return round_magnitude<1, 0>(fminf(fabsf(value), 6)) |
           (bits_as<std::uint32_t>(value) >> 28 & 8);
  };
  return code(pair.x) | code(pair.y) << 4;
}

template <int Bytes>
using Unsigned = std::conditional_t<Bytes == 2, std::uint16_t,
                                    std::conditional_t<Bytes == 4, std::uint32_t, std::uint64_t>>;

}  // namespace ub::bench
