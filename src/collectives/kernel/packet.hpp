#pragma once

// The packet algorithm: each rank pushes its whole input to every peer as stamped cells, and
// reduces what it receives. One exchange, and no rank touches another's buffers.

#include "collectives/kernel/exchange.hpp"
#include "collectives/kernel/reduction.hpp"
#include "collectives/kernel/unaligned.hpp"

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
    exchange.await(Awaited::packets, [&] {
      // All loads come first, so that they are in flight together.
      Cell cells[Batch];
      UB_UNROLL
      for (int i = 0; i < Batch; ++i) {
        const int peer = first + i;
        cells[i] = peer < team.size && peer != team.rank ? load_cell(exchange.inbox(peer) + index)
                                                         : pack(own, exchange.stamp());
      }
      unsigned missing = 0;
      UB_UNROLL
      for (int i = 0; i < Batch; ++i) {
        missing |= has_stamp(cells[i], exchange.stamp()) ? 0 : 1U << i;
        words[i] = payload_of(cells[i]);
      }
      return missing << first;
    });
    if (!exchange.ok()) break;
    UB_UNROLL
    for (int i = 0; i < Batch; ++i) {
      if (first + i < team.size) reduction.add(totals, words[i], first + i);
    }
  }
  return reduction.finish(totals);
}

/// `Batch` is how many ranks' cells are polled at once.
template <int Batch, class Format, class Block>
UB_KERNEL void all_reduce_by_packets(Block& block, const Call& call,
                                     const Reduction<Format>& reduction) {
  const Team& team = call.team;
  const auto cells_in = [](std::size_t bytes) {
    return static_cast<std::uint32_t>(divide_up(bytes, sizeof(Word)));
  };
  const Range range = call.range_of_block(block.index());
  const std::uint32_t first = cells_in(range.begin) + block.thread();
  const std::uint32_t end = cells_in(range.end);
  const auto read = [&](std::uint32_t index) {
    const std::size_t at = index * sizeof(Word);
    return index < end ? load_any<Word>(call.input + at, call.bytes - at) : 0;
  };

  Exchange exchange(block, call);
  const Word first_word = read(first);
  exchange.open(cells_in(call.bytes));

  Word word = first_word;
  UB_NO_UNROLL
  for (std::uint32_t index = first; index < end && exchange.ok(); index += block.threads()) {
    const Cell cell = pack(word, exchange.stamp());
    word = read(index + block.threads());
    UB_NO_UNROLL
    for (int step = 1; step < team.size; ++step) {  // Each rank starts with another peer.
      const int peer = team.rank + step - (team.rank + step < team.size ? 0 : team.size);
      store_cell(exchange.outbox(peer) + index, cell);
    }
  }

  // Headers and the first packets are awaited side by side. A thread reads back only what it has
  // sent and not yet overwritten, so input and output may be the same.
  exchange.check_signatures();
  word = first_word;
  UB_NO_UNROLL
  for (std::uint32_t index = first; index == first || index < end; index += block.threads()) {
    const Word own = word;
    word = read(index + block.threads());
    const Word result = index < end ? reduce_cell<Batch>(exchange, reduction, index, own) : 0;
    if (index == first) {
      exchange.all_ok();
      let_next_kernel_start();  // Only now is it sure not to take a place that a peer's block
                                // needs.
    }
    if (!exchange.ok() || index >= end) break;
    store_any(call.output + index * sizeof(Word), call.bytes - index * sizeof(Word), result);
  }
  if (!exchange.all_ok()) fill_with_nan<Format>(block, call);
}

}  // namespace ub::detail
