#pragma once

#include "collectives/kernel/exchange.hpp"
#include "collectives/kernel/pieces.hpp"
#include "collectives/kernel/scales.hpp"

namespace ub::detail {

/// A worker loads a strip of `Batch` ranks at once, in a world of at most `MostRanks`.
template <int Batch, int MostRanks, bool IsAligned = true>
struct Unrolling {
  static constexpr int batch = Batch;
  static constexpr int most_ranks = MostRanks;
  static constexpr bool is_aligned = IsAligned;
};

/// For any buffers, and for the host.
using NoUnrolling = Unrolling<1, max_ranks, false>;

/// Sums from every rank's input, and stores to every rank's outputs. It is a sink of
/// `Norm::finish`.
template <class Format, class Unrolled>
class DirectRoute {
 public:
  struct Fetched {
    Piece pieces[Unrolled::batch];
  };

  UB_KERNEL DirectRoute(const BlockScratch& scratch, const Call& call)
      : scratch_(scratch), call_(call) {}

  /// Of a batch of ranks, from `first` on.
  [[nodiscard]] UB_KERNEL Fetched fetch(const Spot& spot, int first = 0) const {
    const Buffers from = buffers(side::input, first);
    Fetched fetched;
    UB_UNROLL
    for (int i = 0; i < batch; ++i) {
      fetched.pieces[i] = load_piece<is_aligned>(
          from.of[i], spot.at, exists(first, i) ? spot.bytes : 0, negative_zeros<Format>());
    }
    return fetched;
  }

  [[nodiscard]] UB_KERNEL Piece sum(const Spot& spot, Fetched fetched) const {
    Values<Format> totals = decode_piece<Format>(negative_zeros<Format>());
    UB_NO_UNROLL
    for (int first = 0;; fetched = fetch(spot, first)) {
      UB_UNROLL
      for (const Piece& piece : fetched.pieces) accumulate(totals, piece);
      first += batch;
      if (!has_rank(first)) return encode_piece(totals);
    }
  }

  template <std::uint32_t Bytes>
  UB_KERNEL void put(int which, std::size_t at, std::uint32_t bytes,
                     const Chunk<Bytes>& chunk) const {
    UB_NO_UNROLL
    for (int first = 0; first == 0 || has_rank(first); first += batch) {
      const Buffers to = buffers(which, first);
      UB_UNROLL
      for (int i = 0; i < batch; ++i)
        store_chunk<is_aligned>(to.of[i], at, exists(first, i) ? bytes : 0, chunk);
    }
  }

  template <class Bits>
  UB_KERNEL void put_scale(std::uint32_t row, std::uint32_t group, Bits bits, std::uint32_t member,
                           std::uint32_t members) const {
    const std::size_t in_buffer = scale_index(call_.epilogue, row, group);
    const std::size_t in_staging = std::size_t{row} * call_.epilogue.groups + group;
    UB_NO_UNROLL
    for (std::uint32_t rank = member; rank < static_cast<std::uint32_t>(ranks()); rank += members) {
      store_scale<is_aligned>(scratch_.buffers[side::scales][rank],
                              scratch_.is_staged[side::scales][rank] ? in_staging : in_buffer,
                              bits);
    }
  }

 private:
  static constexpr int batch = Unrolled::batch;
  static constexpr bool is_aligned = Unrolled::is_aligned;

  struct Buffers {
    std::byte* of[batch];
  };

  /// Volatile, or the compiler would read each pointer only when it is needed, and wait for each.
  [[nodiscard]] UB_KERNEL Buffers buffers(int which, int first) const {
    std::byte* const volatile* all = scratch_.buffers[which];
    Buffers result;
    UB_UNROLL
    for (int i = 0; i < batch; ++i) result.of[i] = all[first + i];
    return result;
  }

  [[nodiscard]] UB_KERNEL bool exists(int first, int i) const {
    return i == 0 || first + i < ranks();
  }
  [[nodiscard]] UB_KERNEL int ranks() const { return call_.team.size; }
  [[nodiscard]] UB_KERNEL bool has_rank(int rank) const {
    return batch < Unrolled::most_ranks && rank < ranks();
  }

  const BlockScratch& scratch_;
  const Call& call_;
};

}  // namespace ub::detail
