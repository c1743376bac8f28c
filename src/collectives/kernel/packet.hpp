#pragma once

// The packet all-reduce: each rank pushes its whole input to every peer as stamped cells, and
// reduces what it receives. One exchange, and no rank touches another's buffers. In a
// reduce-scatter, each peer gets only its own part.

#include "collectives/kernel/cells.hpp"
#include "collectives/kernel/reduction.hpp"
#include "collectives/kernel/spoil.hpp"

namespace ub::detail {

/// Waits for cell `index` of every peer, and reduces them with this rank's own word.
template <int Batch, class Format, class Block>
UB_KERNEL Word reduce_cell(Exchange<Block>& exchange, const Reduction<Format>& reduction,
                           std::uint32_t index, Word own) {
  const Team& team = exchange.team();
  typename Reduction<Format>::Totals totals{};
  UB_NO_UNROLL
  for (int first = 0; first < team.size; first += Batch) {
    Word words[Batch];
    receive_words(exchange, index, first, own, [](int /*peer*/) { return true; }, words);
    if (!exchange.ok()) break;
    UB_UNROLL
    for (int i = 0; i < Batch; ++i) {
      if (first + i < team.size) reduction.add(totals, words[i], first + i);
    }
  }
  return reduction.finish(totals);
}

/// Sends each peer word `index` of its part.
template <int Batch, class Block>
UB_KERNEL void scatter_cell(Exchange<Block>& exchange, const Call& call, std::uint32_t index) {
  const Team& team = call.team;
  UB_NO_UNROLL
  for (int first = 1; first < team.size; first += Batch) {
    Word words[Batch]{};
    UB_UNROLL
    for (int i = 0; i < Batch; ++i) {
      if (first + i >= team.size) continue;
      const std::byte* part = call.input() + peer_of_step(team, first + i) * call.bytes;
      words[i] = read_word(part, call.bytes, index);
    }
    UB_UNROLL
    for (int i = 0; i < Batch; ++i) {
      if (first + i >= team.size) continue;
      store_cell(exchange.outbox(peer_of_step(team, first + i)) + index,
                 pack(words[i], exchange.stamp()));
    }
  }
}

/// `Batch` is how many ranks' cells are polled at once.
template <int Batch, class Format, class Block>
UB_KERNEL void reduce_by_packets(Block& block, const Call& call,
                                 const Reduction<Format>& reduction) {
  const bool scatters = call.operation == Operation::reduce_scatter;
  const std::byte* input = call.input() + (scatters ? call.team.rank * call.bytes : 0);
  const Range range = call.range_of_block(block.index());
  const std::uint32_t first = cells_in(range.begin) + block.thread();
  const std::uint32_t end = cells_in(range.end);
  const auto read = [&](std::uint32_t index) {
    return index < end ? read_word(input, call.bytes, index) : 0;
  };

  Exchange exchange(block, call);
  exchange.start();
  const Word first_word = read(first);
  exchange.greet(0);
  exchange.open(0, [&](int sender, std::uint32_t cell) {
    return sender != call.team.rank && cell < cells_in(call.bytes);
  });

  Word word = first_word;
  UB_NO_UNROLL
  for (std::uint32_t index = first; index < end && exchange.ok(); index += block.threads()) {
    if (scatters) {
      scatter_cell<Batch - 1>(exchange, call, index);
    } else {
      const Word own = word;
      word = read(index + block.threads());
      send_to_all(exchange, index, own);
    }
  }

  // Headers and the first packets are awaited side by side. A thread reads back only what it has
  // not yet overwritten, so input and output may be the same.
  exchange.check_signatures();
  let_next_start_once_greeted(block, exchange);
  word = first_word;
  UB_NO_UNROLL
  for (std::uint32_t index = first; index == first || index < end; index += block.threads()) {
    const Word own = word;
    word = read(index + block.threads());
    const Word result = index < end ? reduce_cell<Batch>(exchange, reduction, index, own) : 0;
    if (index == first) exchange.all_ok();  // Rule 3.
    if (!exchange.ok() || index >= end) break;
    write_word(call.output(), call.bytes, index, result);
  }
  if (!exchange.all_ok()) spoil_reduction(block, call);
  exchange.close();
}

}  // namespace ub::detail
