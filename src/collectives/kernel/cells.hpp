#pragma once

// Sending and receiving packets of one word.

#include "collectives/kernel/exchange.hpp"
#include "collectives/kernel/unaligned.hpp"
#include "collectives/kernel/workers.hpp"

namespace ub::detail {

/// What goes by packets is small enough for 32 bits.
UB_KERNEL std::uint32_t cells_in(std::size_t bytes) {
  return divide_up<std::uint32_t>(static_cast<std::uint32_t>(bytes), sizeof(Word));
}

UB_KERNEL std::uint32_t start_of_word(std::uint32_t index) {
  return index * static_cast<std::uint32_t>(sizeof(Word));
}

/// Word `index` of a buffer of `bytes`, which may end within it.
UB_KERNEL Word read_word(const std::byte* buffer, std::size_t bytes, std::uint32_t index) {
  const std::uint32_t at = start_of_word(index);
  return load_any<Word>(buffer + at, static_cast<std::uint32_t>(bytes) - at);
}

UB_KERNEL void write_word(std::byte* buffer, std::size_t bytes, std::uint32_t index, Word word) {
  const std::uint32_t at = start_of_word(index);
  store_any(buffer + at, static_cast<std::uint32_t>(bytes) - at, word);
}

/// The peer of a step from 1 on. Each rank starts with another, to spread the load over the links.
UB_KERNEL int peer_of_step(const Team& team, int step) {
  return team.rank + step - (team.rank + step < team.size ? 0 : team.size);
}

template <class Block>
UB_KERNEL void send_to_all(Exchange<Block>& exchange, std::uint32_t index, Word word) {
  const Cell cell = pack(word, exchange.stamp());
  UB_NO_UNROLL
  for (int step = 1; step < exchange.team().size; ++step) {
    store_cell(exchange.outbox(peer_of_step(exchange.team(), step)) + index, cell);
  }
}

/// Waits for cell `index` of those ranks from `first` on for which `sends(rank)` holds. The other
/// words are `own`.
template <int Batch, class Block, class Sends>
UB_KERNEL void receive_words(Exchange<Block>& exchange, std::uint32_t index, int first, Word own,
                             Sends sends, Word (&words)[Batch]) {
  const Team& team = exchange.team();
  exchange.await(Awaited::packets, [&] {
    // All loads come first, so that they are in flight together.
    Cell cells[Batch];
    UB_UNROLL
    for (int i = 0; i < Batch; ++i) {
      const int peer = first + i;
      cells[i] = peer < team.size && peer != team.rank && sends(peer)
                     ? load_cell(exchange.inbox(peer) + index)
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
}

/// For a packet kernel whose crew 0 has greeted. That crew is in the block's last worker.
template <class Block>
UB_KERNEL void let_next_start_once_greeted(const Block& block, Exchange<Block>& exchange) {
  if (own_worker(block) + 1 != block.threads() / static_cast<std::uint32_t>(worker_lanes)) return;
  exchange.await_greetings(0);
  if (all_lanes(exchange.ok())) let_next_kernel_start();
}

}  // namespace ub::detail
