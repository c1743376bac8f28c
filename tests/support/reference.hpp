#pragma once

// The right answers. Nothing here uses the library's number formats or arithmetic.

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <userbuffers/types.hpp>

namespace ub::test {

using Bytes = std::vector<std::byte>;

std::size_t width_of(DataType type);
bool is_floating(DataType type);

/// Of a floating-point type. `encode` rounds to nearest even, and gives the one canonical NaN.
/// Finite values saturate in FP8.
double decode(DataType type, std::uint64_t bits);
std::uint64_t encode(DataType type, double value);

/// A letter for each rank's node. The nodes come in alphabetical order.
using Layout = std::string;
inline Layout one_node(int ranks) {
  Layout layout(ranks, 'a');
  return layout;
}

/// Reduces one buffer of each rank as the contract says: in rank order within each node, then in
/// the order of the nodes, and rounding once.
Bytes reduce(DataType type, ReduceOp op, const std::vector<Bytes>& inputs, const Layout& layout);

/// The tests' scale for `premul_sum`. No type holds it exactly.
inline constexpr double premul_scale = 1 / 3.0;
inline CallOptions options_of(ReduceOp op) {
  return {.op = op, .scale = op == ReduceOp::premul_sum ? premul_scale : 1};
}
/// Every op that a type takes.
std::vector<ReduceOp> ops_of(DataType type);

/// A call whose data follows from a seed. Sums of it depend on their order.
struct Message {
  std::size_t count = 0;
  DataType type = DataType::f32;
  ReduceOp op = ReduceOp::sum;
  std::uint64_t seed = 0;

  /// The data repeats after this many elements. It is a prime.
  static constexpr std::size_t period = 4099;

  [[nodiscard]] std::size_t bytes() const { return count * width_of(type); }
  [[nodiscard]] Bytes input(int rank) const;
  [[nodiscard]] Bytes expected(const Layout& layout) const;
};

Bytes repeat(const Bytes& piece, std::size_t bytes);
Bytes slice(const Bytes& whole, std::size_t begin, std::size_t bytes);
Bytes encoded(DataType type, const std::vector<double>& values);
Bytes nans(DataType type, std::size_t bytes);
/// The bits of an element of `width` bytes.
std::uint64_t element(const Bytes& buffer, std::size_t index, std::size_t width);

}  // namespace ub::test
