#include "support/norm_reference.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>

namespace ub::test {
namespace {

/// `values` rise, and a tie goes to the even code.
std::uint8_t nearest(const std::vector<float>& values, float magnitude) {
  const auto above =
      static_cast<std::size_t>(std::ranges::lower_bound(values, magnitude) - values.begin());
  if (above == 0 || above == values.size())
    return static_cast<std::uint8_t>(above == 0 ? 0 : above - 1);
  const float middle = (values[above - 1] + values[above]) / 2;
  const bool goes_up = magnitude > middle || (magnitude == middle && above % 2 == 0);
  return static_cast<std::uint8_t>(goes_up ? above : above - 1);
}

const std::vector<float>& e4m3_values() {
  static const std::vector<float> values = [] {
    std::vector<float> list(127);
    for (int code = 0; code < 127; ++code) {
      const auto steps = static_cast<float>(code < 8 ? code : 8 + code % 8);
      list[code] = std::ldexp(steps, std::max(code / 8, 1) - 10);
    }
    return list;
  }();
  return values;
}

std::vector<double> values_of(DataType type, const Bytes& data) {
  std::vector<double> values(data.size() / width_of(type));
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = decode(type, element(data, i, width_of(type)));
  }
  return values;
}

/// `terms` repeat, or are absent.
Bytes added(DataType type, const Bytes& data, const Bytes& terms) {
  if (terms.empty()) return data;
  std::vector<double> sums = values_of(type, data);
  const std::vector<double> others = values_of(type, terms);
  for (std::size_t i = 0; i < sums.size(); ++i) {
    sums[i] = static_cast<float>(sums[i]) + static_cast<float>(others[i % others.size()]);
  }
  return encoded(type, sums);
}

bool is_close(DataType type, double seen, double exact) {
  if (std::isnan(exact) || std::isnan(seen)) return std::isnan(exact) && std::isnan(seen);
  if (seen == decode(type, encode(type, exact))) return true;
  // The unit is the gap that holds the exact value, which is wider above a power of two than below.
  std::uint64_t bits = encode(type, std::abs(exact));
  if (decode(type, bits) <= std::abs(exact) && std::isfinite(decode(type, bits + 1))) ++bits;
  const double unit = decode(type, bits) - decode(type, bits - 1);
  return std::abs(seen - exact) <= unit * (type == DataType::f32 ? 4 : 1) && std::isfinite(unit);
}

float largest_magnitude(std::span<const float> values) {
  float amax = 0;
  for (const float value : values) {
    if (std::isnan(value)) return NAN;
    amax = std::max(amax, std::abs(value));
  }
  return amax;
}

float fp8_scale(const RmsNormArguments& form, float amax) {
  float floor = form.quantization == Quantization::fp8_per_token ? 1 / (512.0F * 448) : 1e-10F;
  if (form.quantization == Quantization::mxfp8) floor = std::numeric_limits<float>::min();
  if (!std::isfinite(amax)) return amax;
  const float scale = std::max(amax / 448, floor);
  if (!form.power_of_two_scales && !has_e8m0_scales(form)) return scale;
  return static_cast<float>(std::exp2(std::ceil(std::log2(double{scale}))));
}

void append_nvfp4(Quantized& result, std::span<const float> group, float global_scale) {
  const std::uint8_t code = to_e4m3(global_scale * largest_magnitude(group) / 6);
  const float scale = code < 127 ? e4m3_values()[code] : 0;
  const auto narrow = [&](float y) { return scale > 0 ? to_e2m1(y * global_scale / scale) : 0; };
  result.scales.push_back(std::byte{code});
  for (std::size_t i = 0; i < group.size(); i += 2) {
    result.codes.push_back(static_cast<std::byte>(narrow(group[i]) | narrow(group[i + 1]) << 4));
  }
}

/// A column has 4 bytes of each row: one float, or the bytes of four groups.
Bytes in_columns(const RmsNormArguments& form, const Bytes& scales, std::byte gap) {
  Bytes result;
  const std::size_t pitch = scales.size() / form.rows;
  for (std::size_t left = 0; left < pitch; left += 4) {
    if (form.scale_stride != 0) result.resize(left * form.scale_stride, gap);
    for (std::size_t row = 0; row < form.rows; ++row) {
      for (std::size_t at = left; at < left + 4; ++at)
        result.push_back(at < pitch ? scales[row * pitch + at] : std::byte{});
    }
  }
  return result;
}

}  // namespace

std::uint8_t to_e4m3(float value) {
  if (std::isnan(value)) return 0x7f;
  return nearest(e4m3_values(), std::abs(value)) | (std::signbit(value) ? 0x80 : 0);
}

std::uint8_t to_e2m1(float value) {
  static const std::vector<float> values{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return nearest(values, std::abs(value)) | (std::signbit(value) ? 8 : 0);
}

Bytes new_residual(const RmsNormArguments& form, const NormData& data) {
  return added(form.type, added(form.type, data.sum, data.bias), data.residual);
}

testing::AssertionResult is_norm_of(const RmsNormArguments& form, const NormData& data,
                                    const Bytes& normed) {
  const std::vector<double> r = values_of(form.type, new_residual(form, data));
  const std::vector<double> weights =
      values_of(form.weight_is_f32 ? DataType::f32 : form.type, data.weight);
  const std::vector<double> seen = values_of(form.type, normed);
  for (std::size_t first = 0; first < r.size(); first += form.hidden) {
    double squares = 0;
    for (std::size_t i = 0; i < form.hidden; ++i) squares += r[first + i] * r[first + i];
    const auto is_huge = [](double value) {
      return std::isfinite(value) && std::abs(value) > 1e16;
    };
    if (std::ranges::any_of(std::span(r).subspan(first, form.hidden), is_huge)) continue;
    const double root = std::sqrt(squares / static_cast<double>(form.hidden) + form.epsilon);
    for (std::size_t i = 0; i < form.hidden; ++i) {
      const double exact = r[first + i] / root * (weights[i] + (form.one_plus_weight ? 1 : 0));
      if (is_close(form.type, seen[first + i], exact)) continue;
      return testing::AssertionFailure() << "element " << i << " of row " << first / form.hidden
                                         << " is " << seen[first + i] << ", not " << exact;
    }
  }
  return testing::AssertionSuccess();
}

std::size_t group_of(const RmsNormArguments& form) {
  if (form.quantization == Quantization::fp8_per_group) return 128;
  if (form.quantization == Quantization::mxfp8) return 32;
  return form.quantization == Quantization::nvfp4 ? 16 : form.hidden;
}

bool has_e8m0_scales(const RmsNormArguments& form) {
  return form.quantization == Quantization::mxfp8 || form.scale_layout == ScaleLayout::packed;
}

Quantized quantize(const RmsNormArguments& form, float global_scale, const Bytes& normed) {
  Quantized result;
  if (form.quantization == Quantization::none) return result;
  const std::vector<double> wide = values_of(form.type, normed);
  const std::vector<float> values(wide.begin(), wide.end());
  const std::size_t group_size = group_of(form);
  for (std::size_t first = 0; first < values.size(); first += group_size) {
    const std::span group = std::span(values).subspan(first, group_size);
    if (form.quantization == Quantization::nvfp4) {
      append_nvfp4(result, group, global_scale);
    } else if (form.quantization == Quantization::fp8_static) {
      for (const float y : group)
        result.codes.push_back(std::byte{to_e4m3(y * (1 / global_scale))});
    } else {
      const float scale = fp8_scale(form, largest_magnitude(group));
      const Bytes stored =
          has_e8m0_scales(form)
              ? Bytes{static_cast<std::byte>(std::isfinite(scale) ? std::ilogb(scale) + 127 : 255)}
              : encoded(DataType::f32, {scale});
      std::ranges::copy(stored, std::back_inserter(result.scales));
      for (const float y : group) result.codes.push_back(std::byte{to_e4m3(y / scale)});
    }
  }
  return result;
}

Bytes lay_out(const RmsNormArguments& form, const Bytes& scales, std::byte gap) {
  if (form.scale_layout == ScaleLayout::row_major || scales.empty()) return scales;
  if (form.scale_layout != ScaleLayout::swizzled) return in_columns(form, scales, gap);
  Bytes result;
  // A tile is an array of 32 by 4 by 4.
  const std::size_t groups = form.hidden / group_of(form);
  for (std::size_t top = 0; top < form.rows; top += 128) {
    for (std::size_t left = 0; left < groups; left += 4) {
      for (std::size_t at = 0; at < 512; ++at) {
        const std::size_t row = top + at / 16 + at / 4 % 4 * 32;
        const std::size_t group = left + at % 4;
        result.push_back(row < form.rows && group < groups ? scales[row * groups + group]
                                                           : std::byte{});
      }
    }
  }
  return result;
}

}  // namespace ub::test
