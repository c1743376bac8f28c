#pragma once

// Sums across nodes. A partial sum of several ranks keeps the accumulator's digits, so that a
// result is rounded once.

#include "collectives/kernel/pieces.hpp"
#include "collectives/kernel/reduction.hpp"

#ifndef __CUDACC__
#include "collectives/host_sums.hpp"
#endif

namespace ub::detail {

struct Term {
  const std::byte* data;
  bool is_partial;  ///< It has Numbers, and not the Bits of one rank's input.
};

/// Adds its terms in the order in which they were appended. Offsets and sizes count the input's
/// bytes, whatever a term holds.
template <class Format>
class Terms {
 public:
  UB_KERNEL explicit Terms(const Reduction<Format>& reduction) : reduction_(reduction) {}

  UB_KERNEL void append(Term term) { terms_[count_++] = term; }

#ifdef __CUDACC__
  template <class Block>
  UB_KERNEL void store_partial(const Block& block, std::byte* to, std::size_t bytes) const {
    for_each_piece(block, bytes, [&](std::size_t at, std::uint32_t size) {
      const auto pieces = bits_as<Pieces>(add(at, size));
      UB_UNROLL
      for (std::uint32_t i = 0; i < widening; ++i) {
        store_chunk<false>(to, widening * at + std::size_t{i} * piece_bytes, wide_size(size, i),
                           pieces.of[i]);
      }
    });
  }

  template <class Block>
  UB_KERNEL void store_result(const Block& block, std::byte* to, std::size_t bytes) const {
    for_each_piece(block, bytes, [&](std::size_t at, std::uint32_t size) {
      store_chunk<false>(to, at, size, result(at, size));
    });
  }
#else
  template <class Block>
  void store_partial(const Block& block, std::byte* to, std::size_t bytes) const {
    Range mine = block.share_of({0, bytes});
    if (widening == 1) mine.begin = store_vectors(to, mine, 1);
    store_tiles<Number>(to, mine, [](Number total) { return total; });
  }

  template <class Block>
  void store_result(const Block& block, std::byte* to, std::size_t bytes) const {
    const bool averages = reduction_.op == ReduceOp::avg;
    Range mine = block.share_of({0, bytes});
    mine.begin = store_vectors(to, mine, averages ? reduction_.ranks : 1);
    if (!averages)
      return store_tiles<Bits>(to, mine, [](Number total) { return Format::encode(total); });
    store_tiles<Bits>(to, mine, [reduction = reduction_](Number total) {
      return Format::encode(reduction.scale(total));
    });
  }
#endif

  [[nodiscard]] UB_KERNEL Piece result(std::size_t at, std::uint32_t bytes) const {
    Totals totals = add(at, bytes);
    if (reduction_.op == ReduceOp::avg) {
      UB_UNROLL
      for (Number& total : totals.of) total = reduction_.scale(total);
    }
    Elements elements;
    UB_UNROLL
    for (int i = 0; i < lanes; ++i) elements.of[i] = Format::encode(totals.of[i]);
    return bits_as<Piece>(elements);
  }

 private:
  using Bits = typename Format::Bits;
  using Number = typename Format::Number;
  static constexpr int lanes = piece_bytes / sizeof(Bits);
  static constexpr std::uint32_t widening = sizeof(Number) == sizeof(Bits) ? 1 : 2;

  struct Elements {
    Bits of[lanes];
  };
  struct Totals {
    Number of[lanes];
  };
  struct Pieces {
    Piece of[widening];
  };

#ifdef __CUDACC__
  template <class Block, class Visit>
  UB_KERNEL static void for_each_piece(const Block& block, std::size_t bytes, Visit visit) {
    const std::size_t stride = std::size_t{piece_bytes} * block.threads();
    UB_NO_UNROLL
    for (std::size_t at = std::size_t{piece_bytes} * block.thread(); at < bytes; at += stride) {
      visit(at, static_cast<std::uint32_t>(least<std::size_t>(bytes - at, piece_bytes)));
    }
  }
#else
  /// Does the start of a floating-point sum whose terms are all as wide as the input, in one pass.
  /// Returns where it stopped.
  std::size_t store_vectors(std::byte* to, Range range, int divisor) const {
    if constexpr (std::is_same_v<Number, float>) {
      if (reduction_.op != ReduceOp::sum && reduction_.op != ReduceOp::avg) return range.begin;
      const std::byte* inputs[max_ranks];
      for (int i = 0; i < count_; ++i) {
        if (widening == 2 && terms_[i].is_partial) return range.begin;
        inputs[i] = terms_[i].data;
      }
      return sum_in_vectors<Format>({inputs, &to, count_, 0, 1, divisor}, range);
    }
    return range.begin;
  }

  /// Takes one term at a time over a tile whose totals stay in the first-level cache.
  template <class Stored, class Finish>
  void store_tiles(std::byte* to, Range range, Finish finish) const {
    constexpr std::size_t tile = 512;
    const std::size_t end = range.end / sizeof(Bits);
    for (std::size_t first = range.begin / sizeof(Bits); first < end; first += tile) {
      const std::size_t count = least(tile, end - first);
      alignas(64) Number totals[tile];
      const auto take = [&](Term term, auto combine) {
        if (widening == 2 && term.is_partial) {
          for (std::size_t i = 0; i < count; ++i) {
            combine(totals[i], element<Number>(term, first + i));
          }
        } else {
          for (std::size_t i = 0; i < count; ++i) {
            combine(totals[i], Format::decode(element<Bits>(term, first + i)));
          }
        }
      };
      take(terms_[0], [](Number& total, Number next) { total = next; });
      for (int i = 1; i < count_; ++i) {
        with_op([&](auto reduction) {
          take(terms_[i],
               [&](Number& total, Number next) { total = reduction.combine(total, next); });
        });
      }
      for (std::size_t i = 0; i < count; ++i) {
        const Stored stored = finish(totals[i]);
        std::memcpy(to + (first + i) * sizeof stored, &stored, sizeof stored);
      }
    }
  }

  template <class Element>
  static Element element(Term term, std::size_t index) {
    Element value;
    std::memcpy(&value, term.data + index * sizeof value, sizeof value);
    return value;
  }
#endif

  /// How much exists of piece `index` of the Numbers for `bytes` of input.
  UB_KERNEL static std::uint32_t wide_size(std::uint32_t bytes, std::uint32_t index) {
    return least(widening * bytes - least(widening * bytes, index * piece_bytes), piece_bytes);
  }

  UB_KERNEL static Totals load(Term term, std::size_t at, std::uint32_t bytes) {
    if (term.is_partial || widening == 1) {
      Pieces pieces;
      UB_UNROLL
      for (std::uint32_t i = 0; i < widening; ++i) {
        pieces.of[i] = load_piece<false>(term.data, widening * at + std::size_t{i} * piece_bytes,
                                         wide_size(bytes, i));
      }
      return bits_as<Totals>(pieces);
    }
    const auto elements = bits_as<Elements>(load_piece<false>(term.data, at, bytes));
    Totals totals;
    UB_UNROLL
    for (int i = 0; i < lanes; ++i) totals.of[i] = Format::decode(elements.of[i]);
    return totals;
  }

  /// Calls `visit` with a constant op, so that the host's loops vectorise.
  template <class Visit>
  UB_KERNEL void with_op(Visit visit) const {
    if (reduction_.op == ReduceOp::min) return visit(Reduction<Format>{{}, ReduceOp::min, 0});
    if (reduction_.op == ReduceOp::max) return visit(Reduction<Format>{{}, ReduceOp::max, 0});
    visit(Reduction<Format>{{}, ReduceOp::sum, 0});
  }

  [[nodiscard]] UB_KERNEL Totals add(std::size_t at, std::uint32_t bytes) const {
    Totals totals = load(terms_[0], at, bytes);
    UB_NO_UNROLL
    for (int term = 1; term < count_; ++term) {
      const Totals next = load(terms_[term], at, bytes);
      with_op([&](Reduction<Format> reduction) {
        UB_UNROLL
        for (int i = 0; i < lanes; ++i) totals.of[i] = reduction.combine(totals.of[i], next.of[i]);
      });
    }
    return totals;
  }

  Reduction<Format> reduction_;
  Term terms_[max_ranks];
  int count_ = 0;
};

}  // namespace ub::detail
