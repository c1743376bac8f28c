#pragma once

// The gathers, broadcast and all-to-all by packets: each rank pushes its part to its receivers. In
// a broadcast only the root has a part, and a barrier is the headers alone.

#include "collectives/gather/parameters.hpp"
#include "protocol/packet_steps.hpp"

namespace ub::detail {

/// Where a rank's input goes: whole to every rank, whole to the root, or a part of it to each rank.
enum class Spread { to_all, to_root, part_to_each };

/// Pushes a thread's word `index` of each peer's part of the input to that peer.
template <class Batches, class Block>
UB_DEVICE void send_parts(const GatherCall& call, const Exchange<Block>& exchange,
                          std::uint32_t index) {
  const Team& team = call.team;
  Batches::for_batches(team, [&](int step) {
    Word words[Batches::batch]{};  // All loads come first, so that they are in flight together.
    Batches::for_peers(team, step, [&](int i) {
      words[i] =
          read_word(call.input() + team.peer_of_step(step + i) * call.bytes, call.bytes, index);
    });
    Batches::for_peers(team, step, [&](int i) { exchange.send(step + i, index, words[i]); });
  });
}

template <class V, class Block, Spread How>
class PartsByPackets : public WordSteps<Block, GatherCall> {
  static constexpr bool to_root = How == Spread::to_root;
  using Base = WordSteps<Block, GatherCall>;
  using Base::block_, Base::call_, Base::exchange_, Base::first_, Base::end_;
  using Batches = BatchingFor<V::most_ranks>;

 public:
  using Base::Base;

  [[nodiscard]] UB_DEVICE bool fills(int sender, std::uint32_t index) const {
    return receives() && sender != call_.team.rank && index < packets_in(bytes_from(sender));
  }

  UB_DEVICE void load() {
    first_word_ = read(first_);
    // A barrier also publishes what earlier kernels stored into peers' shared regions. This fence
    // and the one in `receive` make its relaxed headers a release and an acquire.
    if (call_.is_barrier) fence();
  }

  UB_DEVICE void send() {
    if (to_root && receives()) return;
    Word word = first_word_;
    UB_NO_UNROLL
    for (std::uint32_t index = first_; index < own_end_; index += block_.threads()) {
      if constexpr (How == Spread::part_to_each) {
        send_parts<Batches>(call_, exchange_, index);
      } else {
        const Word own = word;
        word = read(index + block_.threads());
        to_root ? exchange_.send_to(call_.root, index, own)
                : send_to_all<Batches>(exchange_, index, own);
      }
    }
  }

  UB_DEVICE void receive() {
    if (!receives()) return;
    if (call_.is_barrier) fence();
    const int rank = call_.team.rank;
    const bool is_in_place = call_.input() == call_.output() + start_of(rank);
    Word word = first_word_;
    UB_NO_UNROLL
    for (std::uint32_t index = first_; index == first_ || index < end_; index += block_.threads()) {
      const Word own = word;
      word = read(index + block_.threads());
      receive_from_peers(index);
      if (exchange_.ok() && index < own_end_ && !is_in_place) write(rank, index, own);
    }
  }

  UB_DEVICE void poison() const { poison_parts(block_, call_); }

 private:
  [[nodiscard]] UB_DEVICE bool receives() const {
    return !to_root || call_.team.rank == call_.root;
  }
  [[nodiscard]] UB_DEVICE std::uint32_t start_of(int rank) const { return call_.part_starts[rank]; }
  [[nodiscard]] UB_DEVICE std::uint32_t bytes_from(int rank) const {
    return start_of(rank + 1) - start_of(rank);
  }
  [[nodiscard]] UB_DEVICE Word read(std::uint32_t index) const {
    const int rank = call_.team.rank;
    const std::byte* own = call_.input() + (How == Spread::part_to_each ? start_of(rank) : 0);
    return index < own_end_ ? read_word(own, bytes_from(rank), index) : 0;
  }
  UB_DEVICE void write(int rank, std::uint32_t index, Word word) const {
    write_word(call_.output() + start_of(rank), bytes_from(rank), index, word);
  }

  /// Word `index` of every peer's part that has one. Every thread must call it for its first word.
  UB_DEVICE void receive_from_peers(std::uint32_t index) {
    const Team& team = call_.team;
    Batches::for_batches(team, [&](int lowest) {
      unsigned senders = 0;
      Word words[1][Batches::batch]{};
      if (index < end_) {
        Batches::for_peers(team, lowest, [&](int i) {
          if (index < packets_in(bytes_from(team.nth_peer(lowest + i)))) senders |= 1U << i;
        });
        receive_words(exchange_, Awaited::packets, {index}, lowest, words, senders);
      }
      if (index == first_ && lowest == 0) exchange_.all_ok();  // Rule 3.
      if (!exchange_.ok()) return;
      Batches::for_peers(team, lowest, [&](int i) {
        if ((senders >> i & 1) != 0) write(team.nth_peer(lowest + i), index, words[0][i]);
      });
    });
  }

  /// Of this thread's words, those below this are in this rank's part.
  std::uint32_t own_end_ = least(end_, packets_in(bytes_from(call_.team.rank)));
  Word first_word_ = 0;
};

template <class V, class Block>
using GatherPacketSteps = PartsByPackets<V, Block, Spread::to_all>;
template <class V, class Block>
using GatherToRootSteps = PartsByPackets<V, Block, Spread::to_root>;

using GatherPacketKernel = PacketKernel<Moving<2>, GatherPacketSteps>;
using GatherToRootKernel = PacketKernel<Moving<>, GatherToRootSteps>;

}  // namespace ub::detail
