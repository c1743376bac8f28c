#pragma once

#include "collectives/rms_norm/epilogue.hpp"
#include "collectives/rms_norm/own_buffers.hpp"
#include "protocol/exchange.hpp"

namespace ub::detail {

/// The way of this rank's own rows, straight from every rank's input to every rank's outputs. It is
/// a sink of `Norm::finish`.
template <class V>
class DirectRoute {
  using Format = typename V::Format;
  static constexpr bool is_aligned = V::is_fast_path;
  /// The ranks whose strips a worker loads at once. It has registers for 8.
  static constexpr int batch = is_aligned ? least(V::most_ranks, 8) : 1;

 public:
  struct Inputs {
    Fragment fragments[batch];
  };
  struct Fetched {
    Inputs inputs;
    Fragment old;
  };

  UB_DEVICE DirectRoute(const BlockScratch& scratch, const NormCall& call)
      : scratch_(scratch), call_(call), norm_(call) {}

  /// Starts a strip's loads, so that others can be in flight together with them.
  [[nodiscard]] UB_DEVICE Fetched fetch(const Position& position) const {
    return {load_inputs(position, 0), norm_.load_residual(position)};
  }

  [[nodiscard]] UB_DEVICE Fragment new_residual(const Position& position, Fetched fetched) const {
    Values<Format> totals = decode_fragment<Format>(negative_zeros<Format>());
    UB_NO_UNROLL
    for (int first = 0;; fetched.inputs = load_inputs(position, first)) {
      UB_UNROLL
      for (const Fragment& fragment : fetched.inputs.fragments) accumulate(totals, fragment);
      first += batch;
      if (!has_rank(first))
        return norm_.new_residual(position, encode_fragment(totals), fetched.old);
    }
  }

  /// A whole residual goes to every rank, and a shard stays here.
  UB_DEVICE void put_residual(const Position& position, const Fragment& residual) const {
    if (call_.extents[slot::residual_out] != 0) {
      put(slot::residual_out, position.at, position.bytes, residual);
    } else {
      OwnBuffers<is_aligned>{call_}.put_held_residual(position, residual);
    }
  }

  template <std::uint32_t Bytes>
  UB_DEVICE void put(int which, std::size_t at, std::uint32_t bytes,
                     const RawBytes<Bytes>& raw) const {
    UB_NO_UNROLL
    for (int first = 0; first == 0 || has_rank(first); first += batch) {
      const Buffers to = buffers(which, first);
      UB_UNROLL
      for (int i = 0; i < batch; ++i)
        store_raw<is_aligned>(to.of[i], at, exists(first, i) ? bytes : 0, raw);
    }
  }

  template <class Bits>
  UB_DEVICE void put_scale(std::uint32_t row, std::uint32_t group, Bits bits, std::uint32_t member,
                           std::uint32_t members) const {
    const std::size_t in_buffer = scale_index(call_.epilogue, row, group);
    const std::size_t in_staging = std::size_t{row} * call_.epilogue.groups + group;
    UB_NO_UNROLL
    for (std::uint32_t rank = member; rank < static_cast<std::uint32_t>(ranks()); rank += members) {
      store_scale<is_aligned>(scratch_.buffers[slot::scales][rank],
                              scratch_.is_staged[slot::scales][rank] ? in_staging : in_buffer,
                              bits);
    }
  }

 private:
  struct Buffers {
    std::byte* of[batch];
  };

  /// Of a batch of ranks, from `first` on.
  [[nodiscard]] UB_DEVICE Inputs load_inputs(const Position& position, int first) const {
    const Buffers from = buffers(slot::input, first);
    Inputs inputs;
    UB_UNROLL
    for (int i = 0; i < batch; ++i) {
      inputs.fragments[i] = load_fragment<is_aligned>(
          from.of[i], position.at, exists(first, i) ? position.bytes : 0, negative_zeros<Format>());
    }
    return inputs;
  }

  /// Volatile, or the compiler would read each pointer only when it is needed, and wait for each.
  [[nodiscard]] UB_DEVICE Buffers buffers(int which, int first) const {
    std::byte* const volatile* all = scratch_.buffers[which];
    Buffers result;
    UB_UNROLL
    for (int i = 0; i < batch; ++i) result.of[i] = all[first + i];
    return result;
  }

  [[nodiscard]] UB_DEVICE bool exists(int first, int i) const {
    return i == 0 || first + i < ranks();
  }
  [[nodiscard]] UB_DEVICE int ranks() const { return call_.team.size; }
  [[nodiscard]] UB_DEVICE bool has_rank(int rank) const {
    return batch < V::most_ranks && rank < ranks();
  }

  const BlockScratch& scratch_;
  const NormCall& call_;
  Norm<Format, is_aligned> norm_;
};

}  // namespace ub::detail
