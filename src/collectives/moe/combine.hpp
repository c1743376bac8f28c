#pragma once

// Each rank sends the rows that it received tokens for back to those tokens' ranks. There a block
// takes the same chunk from all ranks at once, so that it can add them in rank order.

#include "collectives/moe/tiles.hpp"
#include "protocol/fifo/collective.hpp"
#include "protocol/numeric/operands.hpp"

namespace ub::detail {

/// Where the upper half of `field::extra` holds the number of the dispatch, in a chunk's signature.
inline constexpr int dispatch_shift = 32;

template <class V, class Block>
class CombineFlow : public TileFlow<Block, ExpertCall> {
  using Base = TileFlow<Block, ExpertCall>;
  using Base::block_, Base::call_, Base::fifos_, Base::state_;

 public:
  using Base::Base;

  [[nodiscard]] UB_DEVICE bool begin() const {
    const Routing& routing = *call_.routing;
    const bool is_own =
        routing.identity == call_.identity && routing.tokens_of[this->own_rank()] == call_.tokens;
    block_.spread(0, is_own ? 0 : 1,
                  [&](int /*task*/) { this->reject(ExpertFault::foreign_routing); });
    return !block_.any(!is_own);
  }

  [[nodiscard]] UB_DEVICE Intent intend(int end) const {
    if (is_sending(end)) return state_.send(end, this->chunks_left(end, tokens_of(end)));
    if (this->chunks_left(end, call_.tokens) == 0) return {};
    std::uint32_t chunks = ring_slots;
    UB_NO_UNROLL
    for (int peer = 0; peer < call_.fifos.ranks; ++peer)
      chunks = least(chunks, state_.unread(end_from(peer)));
    // A rank whose chunk has come is not the one that holds the others up.
    return {chunks, chunks != 0 || state_.unread(end) == 0};
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): the skeleton knows this type
  UB_DEVICE void sign(int end, Word (&signature)[field::signature]) const {
    Base::sign(end, signature);
    signature[field::extra] |= call_.routing->dispatch << dispatch_shift;
  }

  [[nodiscard]] UB_DEVICE Note note_of(int end, std::uint32_t chunk) const {
    const std::uint8_t* is_filled =
        call_.routing->is_filled(call_.capacity) + call_.row_of(this->rank_of(end), 0);
    return {this->mask_of(this->chunk_at(end, chunk), tokens_of(end),
                          [&](std::uint32_t token) { return is_filled[token] != 0; }),
            tokens_of(end)};
  }

  [[nodiscard]] UB_DEVICE bool accepts(int end, std::uint32_t chunk, Note note) const {
    return note.second == call_.tokens &&
           note.first == this->mask_for(this->rank_of(end), this->chunk_at(end, chunk));
  }

  UB_DEVICE void move() const {
    CopyDealer dealer(block_);
    fifos_.for_all_chunks([&](int end, std::uint32_t chunk) {
      if (!is_sending(end)) return;
      const Range piece = this->chunk_at(end, chunk).piece;
      this->for_each_record(end, chunk, [&](std::uint32_t token, std::byte* record) {
        const std::size_t row = call_.row_of(this->rank_of(end), token);
        dealer.copy(record, call_.input() + row * call_.record_bytes + piece.begin, piece.size());
      });
    });
    UB_NO_UNROLL
    for (std::uint32_t chunk = 0; chunk < state_.intents[end_from(0)].chunks; ++chunk) add(chunk);
  }

  UB_DEVICE void poison() const {
    UB_NO_UNROLL
    for (std::uint32_t tile = 0; tile < this->own_tiles(call_.tokens); ++tile) {
      const std::size_t first = this->first_token_of(tile);
      const Range rows = Range{first, first + call_.tile_tokens}.below(call_.tokens);
      poison_range(block_, call_, call_.output(),
                   {rows.begin * call_.record_bytes, rows.end * call_.record_bytes});
    }
  }

 private:
  [[nodiscard]] UB_DEVICE std::uint32_t tokens_of(int end) const {
    return least(call_.routing->tokens_of[this->rank_of(end)], call_.capacity);
  }

  UB_DEVICE void add(std::uint32_t chunk) const {
    const auto where = this->chunk_at(end_from(0), chunk);
    const std::size_t pitch = Base::pitch_of(where);
    UB_NO_UNROLL
    for (std::uint32_t i = 0; i < call_.tile_tokens && where.first_token + i < call_.tokens; ++i) {
      Operands<typename V::Format> rows({{}, ReduceOp::sum, 1});
      bool has_rows = false;
      UB_NO_UNROLL
      for (int rank = 0; rank < call_.fifos.ranks; ++rank) {
        const int end = end_from(call_.fifos.local_index_of[rank]);
        const Word mask = state_.notes[end][chunk].first;
        if ((mask >> i & 1) == 0) continue;
        const std::byte* records = state_.data(end, chunk, count_bits(mask) * pitch);
        rows.append({records + count_bits(mask & ((Word{1} << i) - 1)) * pitch, false});
        has_rows = true;
      }
      std::byte* to = call_.output() + std::size_t{where.first_token + i} * call_.record_bytes +
                      where.piece.begin;
      has_rows ? rows.store_result(block_, to, where.piece.size()) : clear(to, where.piece.size());
    }
  }

  UB_DEVICE void clear(std::byte* to, std::size_t bytes) const {
    const std::size_t stride = block_.threads() * sizeof(Word);
    UB_NO_UNROLL
    for (std::size_t at = block_.thread() * sizeof(Word); at < bytes; at += stride)
      store_any(to + at, bytes - at, Word{0});
  }
};

struct Combining {
  using Parameters = ExpertCall;

  static auto with_variant(const KernelKey& key, auto visit) {
    return with_float_format(key.type, [&]<class F>(F /*format*/) { return visit(Variant<F>{}); });
  }
};

using CombineKernel = FifoKernel<Combining, CombineFlow>;

}  // namespace ub::detail
