#pragma once

// All-gather and broadcast by packets: each rank pushes its part to every peer as stamped cells. In
// a broadcast only the root has a part, and a barrier is the headers alone.

#include "collectives/kernel/cells.hpp"
#include "collectives/kernel/spoil.hpp"

namespace ub::detail {

/// `Batch` is how many ranks' cells are polled at once.
template <int Batch, class Block>
UB_KERNEL void gather_by_packets(Block& block, const Call& call) {
  const Team& team = call.team;
  const auto cells_from = [&](int rank) { return cells_in(call.part_of(rank).size()); };
  const Range own_part = call.part_of(team.rank);
  const Range range = call.range_of_block(block.index());
  const std::uint32_t first = cells_in(range.begin) + block.thread();
  const std::uint32_t end = cells_in(range.end);
  const std::uint32_t own_end = least(end, cells_from(team.rank));
  const auto read = [&](std::uint32_t index) {
    return index < own_end ? read_word(call.input(), own_part.size(), index) : 0;
  };

  Exchange exchange(block, call);
  const Word first_word = read(first);
  exchange.open(0, [&](int sender) { return sender == team.rank ? 0 : cells_from(sender); });

  Word word = first_word;
  UB_NO_UNROLL
  for (std::uint32_t index = first; index < own_end && exchange.ok(); index += block.threads()) {
    const Word own = word;
    word = read(index + block.threads());
    send_to_all(exchange, index, own);
  }

  exchange.check_signatures();
  const bool is_in_place = call.input() == call.output() + own_part.begin;
  word = first_word;
  UB_NO_UNROLL
  for (std::uint32_t index = first; index == first || index < end; index += block.threads()) {
    const Word own = word;
    word = read(index + block.threads());
    const auto sends = [&](int rank) { return index < end && index < cells_from(rank); };
    UB_NO_UNROLL
    for (int lowest = 0; lowest < team.size; lowest += Batch) {
      Word words[Batch];
      receive_words(exchange, index, lowest, own, sends, words);
      if (index == first && lowest == 0) confirm_peers(exchange);
      if (!exchange.ok()) break;
      UB_UNROLL
      for (int i = 0; i < Batch; ++i) {
        const int rank = lowest + i;
        if (rank >= team.size || !sends(rank) || (rank == team.rank && is_in_place)) continue;
        const Range part = call.part_of(rank);
        write_word(call.output() + part.begin, part.size(), index, words[i]);
      }
    }
  }
  if (!exchange.all_ok()) spoil_gather(block, call);
}

}  // namespace ub::detail
