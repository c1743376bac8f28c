#pragma once

#include "protocol/call.hpp"
#include "protocol/numeric/narrow_formats.hpp"

namespace ub::detail {

inline constexpr std::array reducible_types{
    DataType::f32,     DataType::f16,     DataType::bf16,   DataType::f64, DataType::i32,
    DataType::i64,     DataType::i8,      DataType::u8,     DataType::u32, DataType::u64,
    DataType::f8_e4m3, DataType::f8_e5m2, DataType::boolean};

/// Calls `visit` with the format of one of the `reducible_types`. Booleans reduce as bytes, by
/// `min` and `max`.
template <class Visit>
auto with_format(DataType type, Visit visit) {
  if (type == DataType::f64) return visit(F64{});
  if (type == DataType::i32) return visit(I32{});
  if (type == DataType::i64) return visit(I64{});
  if (type == DataType::i8) return visit(I8{});
  if (type == DataType::u8 || type == DataType::boolean) return visit(U8{});
  if (type == DataType::u32) return visit(U32{});
  if (type == DataType::u64) return visit(U64{});
  if (type == DataType::f8_e4m3) return visit(F8E4M3{});
  if (type == DataType::f8_e5m2) return visit(F8E5M2{});
  return with_float_format(type, visit);
}

/// The arithmetic of every algorithm: start from rank 0's value, combine the others in rank order,
/// and finish. Kernels construct it with a constant `op` where speed matters.
template <class Format>
struct Reduction : Format {
  using Bits = typename Format::Bits;
  using Number = typename Format::Number;

  ReduceOp op;
  int ranks;
  Number factor = 1;  ///< Of `premul_sum`.

  /// With the op and the factor of a call.
  UB_DEVICE static Reduction of(const Call& call, int ranks) {
    if (!Format::is_floating || call.op != ReduceOp::premul_sum) return {{}, call.op, ranks};
    return {{}, call.op, ranks, static_cast<Number>(bits_as<double>(call.header[field::extra]))};
  }

  /// What an element of a rank's input counts as.
  [[nodiscard]] UB_DEVICE Number term(Bits bits) const {
    if constexpr (Format::is_floating) {
      if (op == ReduceOp::premul_sum) return multiply(Format::decode(bits), factor);
    }
    return Format::decode(bits);
  }

  [[nodiscard]] UB_DEVICE Number combine(Number total, Number next) const {
    if (op == ReduceOp::min || op == ReduceOp::max) {
      const bool beats = op == ReduceOp::min ? next < total : next > total;
      // NOLINTNEXTLINE(misc-redundant-expression): true for NaN
      if constexpr (Format::is_floating) return beats || next != next ? next : total;
      return beats ? next : total;
    }
    if constexpr (Format::is_floating) {
      return op == ReduceOp::prod ? multiply(total, next) : total + next;
    } else {
      const auto a = static_cast<std::make_unsigned_t<Number>>(total);
      const auto b = static_cast<std::make_unsigned_t<Number>>(next);
      return static_cast<Number>(op == ReduceOp::prod ? a * b : a + b);
    }
  }

  [[nodiscard]] UB_DEVICE Number scale(Number total) const {
    return op == ReduceOp::avg ? total / static_cast<Number>(ranks) : total;
  }

  [[nodiscard]] UB_DEVICE Bits finish(Number total) const { return Format::encode(scale(total)); }

  /// The totals of the elements in one word.
  static constexpr int lane_bits = 8 * sizeof(Bits);
  static constexpr int lanes = 64 / lane_bits;
  struct Totals {
    Number lane[lanes];
  };

  /// Takes in the word of `rank`.
  UB_DEVICE void add(Totals& totals, Word word, int rank) const {
    UB_UNROLL
    for (int i = 0; i < lanes; ++i) {
      const Number next = term(static_cast<Bits>(word >> (i * lane_bits)));
      totals.lane[i] = rank == 0 ? next : combine(totals.lane[i], next);
    }
  }

  [[nodiscard]] UB_DEVICE Word finish(const Totals& totals) const {
#ifdef __CUDACC__
    if constexpr (lanes == 4) {
      return Format::encode_pair(scale(totals.lane[0]), scale(totals.lane[1])) |
             Word{Format::encode_pair(scale(totals.lane[2]), scale(totals.lane[3]))} << 32;
    }
#endif
    Word word = 0;
    UB_UNROLL
    for (int i = 0; i < lanes; ++i) word |= Word{finish(totals.lane[i])} << (i * lane_bits);
    return word;
  }
};

}  // namespace ub::detail
