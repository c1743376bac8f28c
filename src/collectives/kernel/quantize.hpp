#pragma once

// From normed values to codes and scales. userbuffers/rms_norm.hpp has the formulas.

#include "collectives/kernel/narrow_formats.hpp"
#include "collectives/kernel/pieces.hpp"

namespace ub::detail {

/// Divides many numbers by one, with the bits of `/` wherever the quotient is not tiny.
class Divisor {
 public:
  UB_KERNEL explicit Divisor(float value) : Divisor(value, 1 / value) {}
  UB_KERNEL Divisor(float value, float reciprocal) : value_(value), reciprocal_(reciprocal) {}

#ifdef __CUDACC__
  /// One correction of the product with a correctly rounded reciprocal is correctly rounded too.
  [[nodiscard]] UB_KERNEL float divide(float number) const {
    const float estimate = __fmul_rn(number, reciprocal_);
    const float quotient = __fmaf_rn(-__fmaf_rn(estimate, value_, -number), reciprocal_, estimate);
    return isnan(quotient) ? estimate : quotient;  // An infinity spoils the correction.
  }
#else
  [[nodiscard]] float divide(float number) const { return number / value_; }
#endif

  [[nodiscard]] UB_KERNEL float reciprocal() const { return reciprocal_; }

 private:
  float value_;
  float reciprocal_;
};

UB_KERNEL float fp8_scale(float amax, float floor) {
  const float scale = Divisor(E4M3::largest, 1 / E4M3::largest).divide(amax);
  return bits_as<float>(F32::encode(scale < floor ? floor : scale));
}

UB_KERNEL float token_scale(float amax) { return fp8_scale(amax, 1 / (512 * E4M3::largest)); }

UB_KERNEL float group_scale(float amax, bool as_power_of_two) {
  const float scale = fp8_scale(amax, 1e-10F);
  const auto bits = bits_as<std::uint32_t>(scale);
  return as_power_of_two && bits != F32::nan ? bits_as<float>((bits + 0x7fffff) & 0x7f800000)
                                             : scale;
}

/// Calls `visit(first, amax, starts_group)` for each run of a lane's values that is in one group.
template <int Group, class Format, class Visit>
UB_KERNEL void for_each_group(const Values<Format>& values, Visit visit) {
  constexpr int run = least(Group, Values<Format>::count);
  UB_UNROLL
  for (int first = 0; first < Values<Format>::count; first += run) {
    std::uint32_t amax = 0;
    UB_UNROLL
    for (int i = first; i < first + run; ++i) amax = most(amax, magnitude_of(values.at[i]));
    visit(first, bits_as<float>(max_over_lanes<Group / run>(amax)),
          own_lane() % (Group / run) == 0);
  }
}

template <class Format>
UB_KERNEL auto to_fp8(const Values<Format>& values) {
  Chunk<Values<Format>::count> codes;
  UB_UNROLL
  for (int i = 0; i < codes.count; ++i) {
    codes.units[i] = E4M3::encode_pair(values.at[4 * i], values.at[4 * i + 1]) |
                     E4M3::encode_pair(values.at[4 * i + 2], values.at[4 * i + 3]) << 16;
  }
  return codes;
}

template <class Format>
UB_KERNEL auto to_fp4(const Values<Format>& values) {
  using Codes = Chunk<Values<Format>::count / 2>;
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

/// `spot` is in elements here. `row_scale` is the global scale, or this row's under
/// `fp8_per_token`. `put(spot, codes)` and `put_scale(group, bits)` take the results. A whole
/// worker calls this together.
template <class Format, class Put, class PutScale>
UB_KERNEL void quantize(const Epilogue& epilogue, Values<Format> values, Spot spot, float row_scale,
                        const Divisor& by_row_scale, Put put, PutScale put_scale) {
  const auto exists = [&](int first) { return static_cast<std::uint32_t>(first) < spot.bytes; };
  if (epilogue.quantization == Quantization::nvfp4) {
    for_each_group<nvfp4_group>(values, [&](int first, float amax, bool starts_group) {
      const Divisor by_largest(E2M1::largest, 1 / E2M1::largest);
      const std::uint32_t code = E4M3::encode(by_largest.divide(row_scale * amax));
      if (starts_group && exists(first)) {
        put_scale((spot.offset + first) / nvfp4_group, static_cast<std::uint8_t>(code));
      }
      const bool is_positive = code != 0 && code < E4M3::nan;
      const Divisor by_scale(is_positive ? E4M3::decode(code) : 1);
      UB_UNROLL
      for (int i = first; i < first + least<int>(nvfp4_group, values.count); ++i) {
        const auto quotient = bits_as<std::uint32_t>(by_scale.divide(values.at[i] * row_scale));
        values.at[i] = bits_as<float>(select_bits(is_positive, quotient, 0));
      }
    });
    return put(Spot{spot.offset / 2, spot.bytes / 2}, to_fp4(values));
  }

  if (epilogue.quantization == Quantization::fp8_per_group) {
    for_each_group<fp8_group>(values, [&](int first, float amax, bool starts_group) {
      const float scale = group_scale(amax, epilogue.has_power_of_two_scales);
      if (starts_group && exists(first)) {
        put_scale((spot.offset + first) / fp8_group, bits_as<std::uint32_t>(scale));
      }
      const Divisor by_scale(scale);
      UB_UNROLL
      for (int i = first; i < first + least<int>(fp8_group, values.count); ++i) {
        values.at[i] = by_scale.divide(values.at[i]);
      }
    });
  } else if (epilogue.quantization == Quantization::fp8_per_token) {
    if (spot.offset == 0) put_scale(0, bits_as<std::uint32_t>(row_scale));
    UB_UNROLL
    for (float& value : values.at) value = by_row_scale.divide(value);
  } else {
    UB_UNROLL
    for (float& value : values.at) value *= by_row_scale.reciprocal();
  }
  put(spot, to_fp8(values));
}

}  // namespace ub::detail
