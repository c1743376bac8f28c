#pragma once

// Each token goes once to every rank that has one of its experts.

#include "collectives/moe/tiles.hpp"
#include "protocol/fifo/collective.hpp"

namespace ub::detail {

struct DispatchCall : ExpertCall {
  /// The ids come first, and then the payloads.
  static constexpr int max_columns = 1 + DispatchArguments::max_payloads;

  struct Column {
    const std::byte* input;
    std::byte* output;
    std::uint32_t start;  ///< In a record. A multiple of 16.
    std::uint32_t bytes;
  } columns[max_columns];
  std::uint32_t experts;
  std::uint32_t top_k;
  bool has_wide_ids;
  Shards owners;  ///< Of the experts.
};

template <class V, class Block>
class DispatchFlow : public TileFlow<Block, DispatchCall> {
  using Base = TileFlow<Block, DispatchCall>;
  using Base::block_, Base::call_, Base::fifos_, Base::state_;

 public:
  using Base::Base;

  /// Routes the block's tokens, and marks all of its rows as unused.
  [[nodiscard]] UB_DEVICE bool begin() const {
    clear_rows();
    bool has_failed = false;
    this->spread_over_tokens(call_.tokens, 1, [&](std::uint32_t token, std::uint32_t /*only*/) {
      has_failed = has_failed || !route(token);
    });
    block_.spread(0, block_.index() == 0 ? 1 : 0, [&](int /*task*/) {
      call_.routing->identity = call_.identity;
      call_.routing->dispatch = fifos_.sequence();
    });
    return !block_.any(has_failed);
  }

  [[nodiscard]] UB_DEVICE Intent intend(int end) const {
    if (is_sending(end)) return state_.send(end, this->chunks_left(end, call_.tokens));
    // The first chunk tells how many follow.
    const bool is_done =
        state_.ends[end].progress.chunks != 0 &&
        this->chunks_left(end, static_cast<std::uint32_t>(state_.notes[end][0].second)) == 0;
    return is_done ? Intent{} : Intent{state_.unread(end), true};
  }

  [[nodiscard]] UB_DEVICE Note note_of(int end, std::uint32_t chunk) const {
    return {this->mask_for(this->rank_of(end), this->chunk_at(end, chunk)), call_.tokens};
  }

  [[nodiscard]] UB_DEVICE bool accepts(int end, std::uint32_t chunk, Note note) const {
    const Word possible =
        this->mask_of(this->chunk_at(end, chunk), static_cast<std::uint32_t>(note.second),
                      [](std::uint32_t /*token*/) { return true; });
    return note.second <= call_.capacity && (note.first & ~possible) == 0;
  }

  UB_DEVICE void move() const {
    CopyDealer dealer(block_);
    fifos_.for_all_chunks([&](int end, std::uint32_t chunk) {
      const Range piece = this->chunk_at(end, chunk).piece;
      this->for_each_record(end, chunk, [&](std::uint32_t token, std::byte* record) {
        const std::size_t row = is_sending(end) ? token : call_.row_of(this->rank_of(end), token);
        if (!is_sending(end) && block_.thread() == 0)
          call_.routing->is_filled(call_.capacity)[row] = 1;
        UB_NO_UNROLL
        for (const DispatchCall::Column& column : call_.columns) {
          const auto begin = most<std::size_t>(piece.begin, column.start);
          const auto stop = least<std::size_t>(piece.end, column.start + column.bytes);
          if (begin >= stop) continue;
          std::byte* in_slot = record + (begin - piece.begin);
          const std::size_t at = row * column.bytes + (begin - column.start);
          dealer.copy(is_sending(end) ? in_slot : column.output + at,
                      is_sending(end) ? column.input + at : in_slot, stop - begin);
        }
      });
    });
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): the skeleton knows this type
  UB_DEVICE void advance(int end) const {
    Base::advance(end);
    if (is_sending(end) || block_.index() != 0) return;
    call_.routing->tokens_of[this->rank_of(end)] =
        static_cast<std::uint32_t>(state_.notes[end][0].second);
  }

  /// Ids of -1 keep the experts' kernels from the rows.
  UB_DEVICE void poison() const { clear_rows(); }

 private:
  UB_DEVICE void clear_rows() const {
    const DispatchCall::Column& ids = call_.columns[0];
    this->spread_over_tokens(call_.capacity, call_.fifos.ranks, [&](std::uint32_t token, int rank) {
      const std::size_t row = call_.row_of(rank, token);
      call_.routing->is_filled(call_.capacity)[row] = 0;
      UB_NO_UNROLL
      for (std::uint32_t at = 0; at < ids.bytes; at += sizeof(std::int32_t))
        store_whole<std::int32_t>(ids.output + row * ids.bytes + at, -1);
    });
  }

  /// False for a token with an id that is no expert's.
  [[nodiscard]] UB_DEVICE bool route(std::uint32_t token) const {
    const std::byte* ids = call_.columns[0].input + std::size_t{token} * call_.columns[0].bytes;
    std::uint32_t targets = 0;
    UB_NO_UNROLL
    for (std::uint32_t k = 0; k < call_.top_k; ++k) {
      const std::int64_t id = call_.has_wide_ids
                                  ? load_whole<std::int64_t>(ids + k * sizeof(std::int64_t))
                                  : load_whole<std::int32_t>(ids + k * sizeof(std::int32_t));
      if (id == -1) continue;
      if (static_cast<Word>(id) >= call_.experts) {
        this->reject(ExpertFault::unknown_expert, token, id);
        return false;
      }
      targets |= 1U << call_.owners.owner_of(static_cast<std::uint32_t>(id));
    }
    call_.routing->targets()[token] = targets;
    return true;
  }
};

using DispatchKernel = FifoKernel<OneVariant<DispatchCall>, DispatchFlow>;

}  // namespace ub::detail
