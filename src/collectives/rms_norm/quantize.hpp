#pragma once

// From normed values to codes and scales. userbuffers/rms_norm.hpp has the formulas.

#include "collectives/rms_norm/position.hpp"
#include "protocol/numeric/fragments.hpp"
#include "protocol/numeric/narrow_formats.hpp"

namespace ub::detail {

/// Divides many numbers by one that is not negative. It gives the bits of `/`, unless the quotient
/// is tiny, or infinite: that comes out as NaN on the GPU.
class Divisor {
 public:
  UB_DEVICE explicit Divisor(float value) : Divisor(value, 1 / value) {}
  UB_DEVICE Divisor(float value, float reciprocal) : value_(value), reciprocal_(reciprocal) {}

  [[nodiscard]] UB_DEVICE float divide(float number) const {
#ifdef __CUDACC__
    // One correction of the product with a correctly rounded reciprocal is correctly rounded too.
    const float estimate = __fmul_rn(number, reciprocal_);
    const float excess = __fmaf_rn(estimate, reciprocal_ == 0 ? 0 : value_, -number);
    return __fmaf_rn(-excess, reciprocal_, estimate);
#else
    static_cast<void>(reciprocal_);
    return number / value_;
#endif
  }

  /// The same for a divisor of at least 1, where the number may be infinite.
  [[nodiscard]] UB_DEVICE float divide_any(float number) const {
    return magnitude_of(number) == 0x7f800000 ? number : divide(number);
  }

 private:
  float value_;
  float reciprocal_;
};

UB_DEVICE float fp8_scale(float amax, float floor) {
  const float scale = Divisor(E4M3::largest, 1 / E4M3::largest).divide_any(amax);
  return bits_as<float>(F32::encode(scale < floor ? floor : scale));
}

UB_DEVICE float token_scale(float amax) { return fp8_scale(amax, 1 / (512 * E4M3::largest)); }

UB_DEVICE float group_scale(float amax, float floor, bool as_power_of_two) {
  const float scale = fp8_scale(amax, floor);
  const auto bits = bits_as<std::uint32_t>(scale);
  return as_power_of_two && bits != F32::nan ? bits_as<float>((bits + 0x7fffff) & 0x7f800000)
                                             : scale;
}

/// Calls `visit(first, amax, lanes)` for each run of a lane's values that is in one group. That
/// many lanes share the group.
template <int Group, class Format, class Visit>
UB_DEVICE void for_each_group(const Values<Format>& values, Visit visit) {
  constexpr int run = least(Group, Values<Format>::count);
  UB_UNROLL
  for (int first = 0; first < Values<Format>::count; first += run) {
    const std::uint32_t amax =
        max_over_lanes<Group / run>(largest_magnitude<run>(&values.at[first]));
    visit(first, bits_as<float>(amax), Group / run);
  }
}

template <class Format>
UB_DEVICE auto to_fp8(const Values<Format>& values) {
  RawBytes<Values<Format>::count> codes;
  UB_UNROLL
  for (int i = 0; i < codes.count; ++i) {
    codes.units[i] = E4M3::encode_pair(values.at[4 * i], values.at[4 * i + 1]) |
                     E4M3::encode_pair(values.at[4 * i + 2], values.at[4 * i + 3]) << 16;
  }
  return codes;
}

template <class Format>
UB_DEVICE auto to_fp4(const Values<Format>& values) {
  using Codes = RawBytes<Values<Format>::count / 2>;
  constexpr int each = 2 * sizeof(typename Codes::Unit);
  Codes codes;
  UB_UNROLL
  for (int i = 0; i < Codes::count; ++i) {
    std::uint32_t unit = 0;
    UB_UNROLL
    for (int j = 0; j < each; ++j) unit |= E2M1::encode(values.at[each * i + j]) << 4 * j;
    codes.units[i] = static_cast<typename Codes::Unit>(unit);
  }
  return codes;
}

template <Quantization Kind>
using Quantizing = std::integral_constant<Quantization, Kind>;

/// Calls `visit` with a Quantizing, so that its loops have no choices to make.
template <class Visit>
UB_DEVICE void with_quantization(const Epilogue& epilogue, Visit visit) {
  using enum Quantization;
  if (epilogue.quantization == none) [[likely]]
    return visit(Quantizing<none>{});
  if (epilogue.quantization == fp8_per_token) return visit(Quantizing<fp8_per_token>{});
  if (epilogue.quantization == fp8_static) return visit(Quantizing<fp8_static>{});
  if (epilogue.quantization == fp8_per_group) return visit(Quantizing<fp8_per_group>{});
  if (epilogue.quantization == mxfp8) return visit(Quantizing<mxfp8>{});
  visit(Quantizing<nvfp4>{});
}

/// Scales the group that starts at `first`, whose own scale is the e4m3 `code`.
template <class Format>
UB_DEVICE void scale_for_fp4(Values<Format>& values, int first, float global_scale,
                             std::uint32_t code) {
  const bool is_positive = code != 0 && code < E4M3::nan;
  const Divisor by_scale(is_positive ? E4M3::decode(code) : 1);
  UB_UNROLL
  for (int i = first; i < first + least<int>(nvfp4_group, Values<Format>::count); ++i) {
    // With its sign, a NaN for an infinite quotient saturates as that would.
    const float number = values.at[i] * global_scale;
    const float quotient = std::copysign(by_scale.divide(number), number);
    values.at[i] = bits_as<float>(select_bits(is_positive, bits_as<std::uint32_t>(quotient), 0));
  }
}

/// For `fp8_per_group` and `mxfp8`. The arguments are those of `quantize`.
template <bool IsMx, class Format, class PutScale>
UB_DEVICE void scale_fp8_groups(const Epilogue& epilogue, Values<Format>& values,
                                std::uint32_t column, std::uint32_t columns, PutScale put_scale) {
  constexpr std::uint32_t group = IsMx ? mxfp8_group : fp8_group;
  for_each_group<group>(values, [&](int first, float amax, std::uint32_t lanes) {
    const float scale =
        group_scale(amax, IsMx ? 0x1p-126F : 1e-10F, IsMx || epilogue.has_power_of_two_scales);
    const auto bits = bits_as<std::uint32_t>(scale);
    const auto place = static_cast<std::uint32_t>(first);
    if (place < columns && (IsMx || epilogue.has_byte_scales)) {
      put_scale((column + place) / group, static_cast<std::uint8_t>(bits >> 23), lanes);
    } else if (place < columns) {
      put_scale((column + place) / group, bits, lanes);
    }
    const Divisor by_scale(scale);
    UB_UNROLL
    for (int i = first; i < first + least<int>(group, values.count); ++i) {
      values.at[i] = by_scale.divide(values.at[i]);
    }
  });
}

/// The values start at `column`, and `columns` of them exist. `row_scale` is the global scale, or
/// this row's under `fp8_per_token`. `put(codes)` and `put_scale(group, bits, lanes)` take the
/// results. A whole worker calls this together.
template <Quantization Kind, class Format, class Put, class PutScale>
UB_DEVICE void quantize(const Epilogue& epilogue, Values<Format> values, std::uint32_t column,
                        std::uint32_t columns, float row_scale, Put put, PutScale put_scale) {
  [[maybe_unused]] const auto exists = [&](std::uint32_t first) { return first < columns; };
  if constexpr (Kind == Quantization::fp8_per_token) {
    const Divisor by_row_scale(row_scale);
    UB_UNROLL
    for (float& value : values.at) value = by_row_scale.divide(value);
  } else if constexpr (Kind == Quantization::fp8_static) {
    const float reciprocal = 1 / row_scale;
    UB_UNROLL
    for (float& value : values.at) value *= reciprocal;
  } else if constexpr (Kind == Quantization::fp8_per_group || Kind == Quantization::mxfp8) {
    scale_fp8_groups<Kind == Quantization::mxfp8>(epilogue, values, column, columns, put_scale);
  } else if constexpr (Kind == Quantization::nvfp4) {
    for_each_group<nvfp4_group>(values, [&](int first, float amax, std::uint32_t lanes) {
      const Divisor by_largest(E2M1::largest, 1 / E2M1::largest);
      const std::uint32_t code = E4M3::encode(by_largest.divide_any(row_scale * amax));
      if (exists(first))
        put_scale((column + first) / nvfp4_group, static_cast<std::uint8_t>(code), lanes);
      scale_for_fp4(values, first, row_scale, code);
    });
    put(to_fp4(values));
  }
  if constexpr (Kind != Quantization::none && Kind != Quantization::nvfp4) put(to_fp8(values));
}

}  // namespace ub::detail
