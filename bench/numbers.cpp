#include "numbers.hpp"

#include <bit>
#include <cmath>

#include "protocol/numeric/formats.hpp"

namespace ub::bench {
namespace {

constexpr std::uint64_t fp8_sign = 0x80;

/// The bits for NaN and infinity give numbers beyond the type's range.
double fp8_magnitude(DataType type, std::uint64_t bits) {
  const int fraction_bits = type == DataType::f8_e4m3 ? 3 : 2;
  const int bias = type == DataType::f8_e4m3 ? 7 : 15;
  const int one = 1 << fraction_bits;
  const int exponent = static_cast<int>(bits % fp8_sign) / one;
  const int fraction = static_cast<int>(bits % one);
  if (exponent == 0) return std::ldexp(fraction, 1 - bias - fraction_bits);
  return std::ldexp(one + fraction, exponent - bias - fraction_bits);
}

std::uint64_t nearest_fp8(DataType type, double value) {
  std::uint64_t bits = 0;
  for (; bits + 1 < fp8_sign; ++bits) {
    const double halfway = (fp8_magnitude(type, bits) + fp8_magnitude(type, bits + 1)) / 2;
    if (std::abs(value) < halfway || (std::abs(value) == halfway && bits % 2 == 0)) break;
  }
  return value < 0 ? fp8_sign | bits : bits;
}

}  // namespace

std::uint64_t bits_of(DataType type, double value) {
  if (is_integer(type)) return static_cast<std::int64_t>(value);
  if (is_fp8(type)) return nearest_fp8(type, value);
  if (type == DataType::f64) return std::bit_cast<std::uint64_t>(value);
  return detail::with_float_format(type, [&]<class Format>(Format /*format*/) -> std::uint64_t {
    return Format::encode(static_cast<float>(value));
  });
}

double value_of(DataType type, std::uint64_t bits) {
  if (is_fp8(type)) return ((bits & fp8_sign) != 0 ? -1 : 1) * fp8_magnitude(type, bits);
  if (type == DataType::f64) return std::bit_cast<double>(bits);
  return detail::with_float_format(type, [&]<class Format>(Format /*format*/) -> double {
    return Format::decode(static_cast<typename Format::Bits>(bits));
  });
}

}  // namespace ub::bench
