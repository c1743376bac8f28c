#pragma once

// The number formats that reduce. Each has its stored Bits and the Number that it accumulates in.
// `encode` rounds to nearest even, and gives every NaN the same bits, which are those that a GPU's
// conversions give.

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include <userbuffers/types.hpp>

#include "protocol/primitives.hpp"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace ub::detail {

template <class To, class From>
UB_DEVICE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
  return to;
}

/// Without a branch, so that the host's loops vectorise.
UB_DEVICE std::uint32_t select_bits(bool condition, std::uint32_t yes, std::uint32_t no) {
  const std::uint32_t mask = condition ? ~0U : 0U;
  return (yes & mask) | (no & ~mask);
}

// These round alike wherever they are inlined. A compiler may fuse `a * b + c` here and not there.
#ifdef __CUDACC__
UB_DEVICE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
UB_DEVICE float multiply(float a, float b) { return __fmul_rn(a, b); }
UB_DEVICE double multiply(double a, double b) { return __dmul_rn(a, b); }
template <bool NeedsEveryDigit>
UB_DEVICE float inverse_root(float value) {
  return NeedsEveryDigit ? __frsqrt_rn(value) : rsqrtf(value);
}
#else
inline float multiply_add(float a, float b, float c) { return a * b + c; }  // Built not to fuse.
template <class Number>
Number multiply(Number a, Number b) {
  return a * b;
}
template <bool NeedsEveryDigit>
float inverse_root(float value) {
  return static_cast<float>(1 / std::sqrt(double{value}));
}
#endif

template <class StoredBits, class Accumulated>
struct FormatBase {
  using Bits = StoredBits;
  using Number = Accumulated;
  static constexpr bool is_floating = std::is_floating_point_v<Number>;
  static constexpr Bits nan = std::numeric_limits<Bits>::max() >> 1;
};

/// A type that accumulates in itself.
template <class StoredBits, class Accumulated>
struct Native : FormatBase<StoredBits, Accumulated> {
  UB_DEVICE static Accumulated decode(StoredBits bits) { return bits_as<Accumulated>(bits); }
  UB_DEVICE static StoredBits encode(Accumulated value) {
    if constexpr (Native::is_floating) {
      // NOLINTNEXTLINE(misc-redundant-expression): true for NaN
      return value != value ? Native::nan : bits_as<StoredBits>(value);
    } else {
      return bits_as<StoredBits>(value);
    }
  }
};

using F32 = Native<std::uint32_t, float>;
using F64 = Native<std::uint64_t, double>;
using I32 = Native<std::uint32_t, std::int32_t>;
using I64 = Native<std::uint64_t, std::int64_t>;
using U32 = Native<std::uint32_t, std::uint32_t>;
using U64 = Native<std::uint64_t, std::uint64_t>;

/// An 8-bit integer accumulates in 32 bits, so that its average is exact.
template <class Integer>
struct Byte : FormatBase<std::uint8_t, std::int32_t> {
  UB_DEVICE static Number decode(Bits bits) { return static_cast<Integer>(bits); }
  UB_DEVICE static Bits encode(Number value) { return static_cast<Bits>(value); }
};

using I8 = Byte<std::int8_t>;
using U8 = Byte<std::uint8_t>;

struct BF16 : FormatBase<std::uint16_t, float> {
  UB_DEVICE static float decode(Bits bits) { return bits_as<float>(std::uint32_t{bits} << 16); }

#ifdef __CUDACC__
  UB_DEVICE static Bits encode(float value) { return bits_as<Bits>(__float2bfloat16_rn(value)); }
  UB_DEVICE static std::uint32_t encode_pair(float low, float high) {
    return bits_as<std::uint32_t>(__floats2bfloat162_rn(low, high));
  }
  UB_DEVICE static void decode_pair(std::uint32_t pair, float& low, float& high) {
    low = bits_as<float>(pair << 16);
    high = bits_as<float>(pair & 0xffff0000);
  }
#if __CUDA_ARCH__ >= 800
  UB_DEVICE static std::uint32_t add_pairs(std::uint32_t a, std::uint32_t b) {
    return bits_as<std::uint32_t>(__hadd2(bits_as<__nv_bfloat162>(a), bits_as<__nv_bfloat162>(b)));
  }
#endif
#else
  static Bits encode(float value) {
    const auto bits = bits_as<std::uint32_t>(value);
    const auto rounded = static_cast<Bits>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    return value != value ? nan : rounded;
  }
#endif
};

struct F16 : FormatBase<std::uint16_t, float> {
#ifdef __CUDACC__
  UB_DEVICE static float decode(Bits bits) { return __half2float(bits_as<__half>(bits)); }
  UB_DEVICE static Bits encode(float value) { return bits_as<Bits>(__float2half_rn(value)); }
  UB_DEVICE static std::uint32_t encode_pair(float low, float high) {
    return bits_as<std::uint32_t>(__floats2half2_rn(low, high));
  }
  UB_DEVICE static void decode_pair(std::uint32_t pair, float& low, float& high) {
    low = __low2float(bits_as<__half2>(pair));
    high = __high2float(bits_as<__half2>(pair));
  }
  UB_DEVICE static std::uint32_t add_pairs(std::uint32_t a, std::uint32_t b) {
    return bits_as<std::uint32_t>(__hadd2(bits_as<__half2>(a), bits_as<__half2>(b)));
  }
#else
  static float decode(Bits bits) {
    const std::uint32_t magnitude = bits & 0x7fffU;
    // Exponents are biased by 15 and by 127. The highest one stays the highest.
    const std::uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224U : 112U) << 23);
    const float subnormal = static_cast<float>(static_cast<std::int32_t>(magnitude)) * 0x1p-24F;
    return bits_as<float>(
        (bits & 0x8000U) << 16 |
        select_bits(magnitude < 0x400, bits_as<std::uint32_t>(subnormal), normal));
  }

  static Bits encode(float value) {
    const auto bits = bits_as<std::uint32_t>(value);
    const std::uint32_t magnitude = bits & 0x7fffffff;
    const std::uint32_t normal = (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Floats from 0.5 to 1 lie 2^-24 apart, as subnormal halves do, so the addition rounds.
    const std::uint32_t subnormal =
        bits_as<std::uint32_t>(bits_as<float>(magnitude) + 0.5F) - (126U << 23);
    const std::uint32_t rounded =
        select_bits(magnitude < 113U << 23, subnormal, least(normal, 0x7c00U));
    return static_cast<Bits>(
        select_bits(magnitude > 0x7f800000, nan, (bits >> 16 & 0x8000) | rounded));
  }
#endif
};

inline constexpr std::array float_types{DataType::f32, DataType::f16, DataType::bf16};

/// Calls `visit` with the format of one of the `float_types`, which accumulate in fp32.
template <class Visit>
auto with_float_format(DataType type, Visit visit) {
  if (type == DataType::f32) return visit(F32{});
  if (type == DataType::f16) return visit(F16{});
  if (type == DataType::bf16) return visit(BF16{});
  throw Error(ErrorCode::invalid_argument, "no kernel computes with this type");
}

}  // namespace ub::detail
