#include "support/reference.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace ub::test {
namespace {

struct Shape {
  int exponent_bits;
  int fraction_bits;

  [[nodiscard]] int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  [[nodiscard]] std::uint64_t sign() const { return 1ULL << (exponent_bits + fraction_bits); }
  [[nodiscard]] std::uint64_t infinity() const { return sign() - (1ULL << fraction_bits); }
};

Shape shape_of(DataType type) {
  if (type == DataType::f16) return {5, 10};
  if (type == DataType::bf16) return {8, 7};
  if (type == DataType::f8_e4m3) return {4, 3};
  if (type == DataType::f8_e5m2) return {5, 2};
  return type == DataType::f32 ? Shape{8, 23} : Shape{11, 52};
}

template <class Number>
Number fold(ReduceOp op, const std::vector<Number>& terms) {
  if (std::ranges::any_of(terms, [](Number term) { return std::isnan(term); })) return NAN;
  if (op == ReduceOp::min) return *std::ranges::min_element(terms);
  if (op == ReduceOp::max) return *std::ranges::max_element(terms);
  Number total = terms[0];
  for (std::size_t i = 1; i < terms.size(); ++i)
    total = op == ReduceOp::prod ? total * terms[i] : total + terms[i];
  return total;
}

template <class Number>
std::uint64_t reduce_floats(DataType type, ReduceOp op, const std::vector<std::uint64_t>& bits,
                            const Layout& layout) {
  std::vector<Number> partials;
  std::vector<Number> terms;
  for (char node = 'a'; node <= std::ranges::max(layout); ++node) {
    terms.clear();
    for (std::size_t rank = 0; rank < bits.size(); ++rank) {
      const auto term = static_cast<Number>(decode(type, bits[rank]));
      if (layout[rank] == node) terms.push_back(term * static_cast<Number>(options_of(op).scale));
    }
    partials.push_back(fold(op, terms));
  }
  const Number total = fold(op, partials);
  return encode(type, op == ReduceOp::avg ? total / static_cast<Number>(bits.size()) : total);
}

template <class Integer>
std::uint64_t reduce_integers(ReduceOp op, const std::vector<std::uint64_t>& bits) {
  const auto value = [](std::uint64_t term) { return static_cast<Integer>(term); };
  if (op == ReduceOp::min) return std::ranges::min(bits, {}, value);
  if (op == ReduceOp::max) return std::ranges::max(bits, {}, value);
  std::uint64_t total = op == ReduceOp::prod ? 1 : 0;
  for (const std::uint64_t term : bits)
    total = op == ReduceOp::prod ? total * term : total + static_cast<std::uint64_t>(value(term));
  // The sum of an 8-bit average does not wrap around.
  using Sum = std::conditional_t<sizeof(Integer) == 1, int, Integer>;
  return op == ReduceOp::avg ? static_cast<Sum>(total) / static_cast<Sum>(bits.size()) : total;
}

std::uint64_t reduce_element(DataType type, ReduceOp op, const std::vector<std::uint64_t>& terms,
                             const Layout& layout) {
  if (type == DataType::i8) return reduce_integers<std::int8_t>(op, terms);
  if (type == DataType::u8) return reduce_integers<std::uint8_t>(op, terms);
  if (type == DataType::i32) return reduce_integers<std::int32_t>(op, terms);
  if (type == DataType::u32) return reduce_integers<std::uint32_t>(op, terms);
  if (type == DataType::i64) return reduce_integers<std::int64_t>(op, terms);
  if (type == DataType::u64) return reduce_integers<std::uint64_t>(op, terms);
  if (type == DataType::f64) return reduce_floats<double>(type, op, terms, layout);
  if (type != DataType::boolean) return reduce_floats<float>(type, op, terms, layout);
  const auto trues = static_cast<std::size_t>(std::ranges::count(terms, 1));
  const std::size_t needed = op == ReduceOp::sum || op == ReduceOp::max ? 1 : terms.size();
  return trues >= needed ? 1 : 0;
}

std::uint64_t scramble(std::uint64_t value) {
  for (int round = 0; round < 3; ++round) value = (value ^ value >> 31) * 0xd1342543de82ef95 + 1;
  return value ^ value >> 32;
}

Bytes one_period(const Message& message, int rank) {
  const std::size_t width = width_of(message.type);
  Bytes data(std::min(message.count, Message::period) * width);
  for (std::size_t i = 0; i * width < data.size(); ++i) {
    std::uint64_t bits = scramble(scramble(message.seed * 16 + rank) + i);
    if (is_floating(message.type)) {
      const auto fraction = static_cast<double>(static_cast<std::int64_t>(bits)) * 0x1p-63;
      bits = encode(message.type, std::ldexp(fraction, static_cast<int>(bits % 24) - 14));
    }
    // In turn mostly false and mostly true, so that both an OR and an AND of many ranks vary.
    if (message.type == DataType::boolean) bits = (bits % 8 == 0 ? 1 : 0) ^ i % 2;
    std::memcpy(&data[i * width], &bits, width);
  }
  return data;
}

}  // namespace

std::size_t width_of(DataType type) {
  if (type == DataType::f16 || type == DataType::bf16) return 2;
  if (type == DataType::f32 || type == DataType::i32 || type == DataType::u32) return 4;
  return type == DataType::f64 || type == DataType::i64 || type == DataType::u64 ? 8 : 1;
}

bool is_floating(DataType type) {
  return type == DataType::f16 || type == DataType::bf16 || type == DataType::f32 ||
         type == DataType::f64 || type == DataType::f8_e4m3 || type == DataType::f8_e5m2;
}

std::vector<ReduceOp> ops_of(DataType type) {
  std::vector ops{ReduceOp::sum, ReduceOp::min, ReduceOp::max, ReduceOp::prod};
  if (type != DataType::boolean) ops.push_back(ReduceOp::avg);
  if (is_floating(type)) ops.push_back(ReduceOp::premul_sum);
  return ops;
}

double decode(DataType type, std::uint64_t bits) {
  const Shape shape = shape_of(type);
  const std::uint64_t magnitude = bits & (shape.sign() - 1);
  // E4M3 has no infinity, and its highest exponent holds numbers but for one NaN.
  const bool has_infinity = type != DataType::f8_e4m3;
  if (has_infinity ? magnitude > shape.infinity() : magnitude == 0x7f) return NAN;
  const auto exponent = static_cast<int>(magnitude >> shape.fraction_bits);
  const std::uint64_t one = 1ULL << shape.fraction_bits;
  const double value =
      has_infinity && magnitude == shape.infinity()
          ? INFINITY
          : std::ldexp(static_cast<double>(magnitude % one + (exponent > 0 ? one : 0)),
                       std::max(exponent, 1) - shape.bias() - shape.fraction_bits);
  return (bits & shape.sign()) != 0 ? -value : value;
}

std::uint64_t encode(DataType type, double value) {
  const Shape shape = shape_of(type);
  if (std::isnan(value)) return shape.sign() - 1;
  const std::uint64_t sign = std::signbit(value) ? shape.sign() : 0;
  std::uint64_t limit = type == DataType::f8_e4m3 ? 0x7e : shape.infinity();
  if (std::isinf(value)) return sign | limit;
  if (type == DataType::f8_e5m2) --limit;
  if (value == 0) return sign;
  const int exponent = std::max(std::ilogb(value), 1 - shape.bias());
  const auto steps = static_cast<std::uint64_t>(
      std::nearbyint(std::ldexp(std::abs(value), shape.fraction_bits - exponent)));
  const auto below = static_cast<std::uint64_t>(exponent + shape.bias() - 1) << shape.fraction_bits;
  return sign | std::min(below + steps, limit);
}

Bytes reduce(DataType type, ReduceOp op, const std::vector<Bytes>& inputs, const Layout& layout) {
  const std::size_t width = width_of(type);
  Bytes output(inputs.front().size());
  std::vector<std::uint64_t> terms(inputs.size());
  for (std::size_t i = 0; i * width < output.size(); ++i) {
    std::ranges::transform(inputs, terms.begin(),
                           [&](const Bytes& input) { return element(input, i, width); });
    const std::uint64_t result = reduce_element(type, op, terms, layout);
    std::memcpy(&output[i * width], &result, width);
  }
  return output;
}

Bytes repeat(const Bytes& piece, std::size_t bytes) {
  Bytes whole(bytes);
  for (std::size_t at = 0; at < bytes; at += piece.size()) {
    std::memcpy(&whole[at], piece.data(), std::min(piece.size(), bytes - at));
  }
  return whole;
}

Bytes slice(const Bytes& whole, std::size_t begin, std::size_t bytes) {
  return {whole.data() + begin, whole.data() + begin + bytes};
}

Bytes encoded(DataType type, const std::vector<double>& values) {
  Bytes data(values.size() * width_of(type));
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::uint64_t bits = encode(type, values[i]);
    std::memcpy(&data[i * width_of(type)], &bits, width_of(type));
  }
  return data;
}

Bytes nans(DataType type, std::size_t bytes) { return repeat(encoded(type, {NAN}), bytes); }

std::uint64_t element(const Bytes& buffer, std::size_t index, std::size_t width) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &buffer[index * width], width);
  return bits;
}

Bytes Message::input(int rank) const { return repeat(one_period(*this, rank), bytes()); }

Bytes Message::expected(const Layout& layout) const {
  const auto world_size = static_cast<int>(layout.size());
  std::vector<Bytes> inputs(world_size);
  for (int rank = 0; rank < world_size; ++rank) inputs[rank] = one_period(*this, rank);
  return repeat(reduce(type, op, inputs, layout), bytes());
}

}  // namespace ub::test
