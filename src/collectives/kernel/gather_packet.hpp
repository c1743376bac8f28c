#pragma once

// All-gather and broadcast by packets: each rank pushes its part to every peer as stamped cells. In
// a broadcast only the root has a part, and a barrier is the headers alone.

#include "collectives/kernel/cells.hpp"
#include "collectives/kernel/spoil.hpp"

namespace ub::detail {

UB_KERNEL std::uint32_t bytes_from(const Call& call, int rank) {
  return call.part_starts[rank + 1] - call.part_starts[rank];
}

/// `words` are those at `index` in the parts of the ranks from `lowest` on.
template <int Batch, class Sends>
UB_KERNEL void write_gathered(const Call& call, std::uint32_t index, int lowest, Sends sends,
                              const Word (&words)[Batch], bool is_in_place) {
  UB_UNROLL
  for (int i = 0; i < Batch; ++i) {
    const int rank = lowest + i;
    if (rank >= call.team.size || !sends(rank) || (rank == call.team.rank && is_in_place)) continue;
    write_word(call.output() + call.part_starts[rank], bytes_from(call, rank), index, words[i]);
  }
}

/// `Batch` is how many ranks' cells are polled at once, in a world of at most `MostRanks`.
template <int Batch, int MostRanks, class Block>
UB_KERNEL void gather_by_packets(Block& block, const Call& call) {
  const Team& team = call.team;
  const auto cells_from = [&](int rank) { return cells_in(bytes_from(call, rank)); };
  const Range range = call.range_of_block(block.index());
  const std::uint32_t first = cells_in(range.begin) + block.thread();
  const std::uint32_t end = cells_in(range.end);
  const std::uint32_t own_end = least(end, cells_from(team.rank));
  const auto read = [&](std::uint32_t index) {
    return index < own_end ? read_word(call.input(), bytes_from(call, team.rank), index) : 0;
  };

  Exchange exchange(block, call);
  exchange.start();
  const Word first_word = read(first);
  exchange.greet(0);
  exchange.open(0, [&](int sender, std::uint32_t cell) {
    return sender != team.rank && cell < cells_from(sender);
  });

  Word word = first_word;
  UB_NO_UNROLL
  for (std::uint32_t index = first; index < own_end && exchange.ok(); index += block.threads()) {
    const Word own = word;
    word = read(index + block.threads());
    send_to_all(exchange, index, own);
  }

  exchange.check_signatures();
  let_next_start_once_greeted(block, exchange);
  const bool is_in_place = call.input() == call.output() + call.part_starts[team.rank];
  word = first_word;
  UB_NO_UNROLL
  for (std::uint32_t index = first; index == first || index < end; index += block.threads()) {
    const Word own = word;
    word = read(index + block.threads());
    const auto sends = [&](int rank) {
      return index < end && start_of_word(index) < bytes_from(call, rank);
    };
    UB_NO_UNROLL
    for (int lowest = 0; lowest == 0 || lowest < least(team.size, MostRanks); lowest += Batch) {
      Word words[Batch];
      receive_words(exchange, index, lowest, own, sends, words);
      if (index == first && lowest == 0) exchange.all_ok();  // Rule 3.
      if (!exchange.ok()) break;
      write_gathered(call, index, lowest, sends, words, is_in_place);
    }
  }
  if (!exchange.all_ok()) spoil_gather(block, call);
  exchange.close();
}

}  // namespace ub::detail
