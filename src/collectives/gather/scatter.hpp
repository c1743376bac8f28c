#pragma once

#include "collectives/gather/packets.hpp"
#include "collectives/plain.hpp"

namespace ub::detail {

/// In place, the root's own part is finished from the start.
UB_DEVICE bool scatters_in_place(const GatherCall& call) {
  return call.team.rank == call.root && call.output() == call.input() + call.root * call.bytes;
}

template <class Block>
UB_DEVICE void poison_scattered(Block& block, const GatherCall& call) {
  if (scatters_in_place(call)) return;
  poison_range(block, call, call.output(), call.range_of_block(block.index()));
}

/// The root pushes each part to its rank. A thread has the same word of every part.
template <class V, class Block>
class ScatterPacketSteps : public WordSteps<Block, GatherCall> {
  using Base = WordSteps<Block, GatherCall>;
  using Base::block_, Base::call_, Base::exchange_, Base::first_, Base::end_;
  using Batches = BatchingFor<V::most_ranks>;

 public:
  using Base::Base;

  [[nodiscard]] UB_DEVICE bool fills(int sender, std::uint32_t index) const {
    return !is_root() && sender == call_.root && index < packets_in(call_.bytes);
  }

  UB_DEVICE void load() const {}

  UB_DEVICE void send() const {
    UB_NO_UNROLL
    for (std::uint32_t index = first_; index < end_ && is_root(); index += block_.threads())
      send_parts<Batches>(call_, exchange_, index);
  }

  UB_DEVICE void receive() {
    UB_NO_UNROLL
    for (std::uint32_t index = first_; index == first_ || index < end_; index += block_.threads()) {
      const Word word = index < end_ ? own_word(index) : 0;
      if (index == first_) exchange_.all_ok();  // Rule 3.
      if (!exchange_.ok() || index >= end_ || scatters_in_place(call_)) return;
      write_word(call_.output(), call_.bytes, index, word);
    }
  }

  UB_DEVICE void poison() const { poison_scattered(block_, call_); }

 private:
  [[nodiscard]] UB_DEVICE bool is_root() const { return call_.team.rank == call_.root; }
  [[nodiscard]] UB_DEVICE Word read(int part, std::uint32_t index) const {
    return read_word(call_.input() + part * call_.bytes, call_.bytes, index);
  }

  UB_DEVICE Word own_word(std::uint32_t index) {
    if (is_root()) return read(call_.root, index);
    Packet packet{};
    exchange_.await(Awaited::packets, [&] {
      packet = load_packet(exchange_.inbox(call_.root) + index);
      return has_stamp(packet, exchange_.stamp()) ? 0U : 1U << call_.root;
    });
    return payload_of(packet);
  }
};

/// Each rank reads its own part straight from the root's input.
template <class V, class Block>
class ScatterSteps : public ByteSteps<ScatterSteps<V, Block>, Block, GatherCall> {
  using Base = ByteSteps<ScatterSteps, Block, GatherCall>;
  using Base::block_, Base::call_;

 public:
  using Base::Base;

  [[nodiscard]] UB_DEVICE Range piece_of(int rank) const { return this->piece_in_part_of(rank); }

  UB_DEVICE void work(Exchange<Block>& /*exchange*/, Range part) const {
    if (!scatters_in_place(call_)) block_.fan_out(call_.root, part, 1U << call_.team.rank);
  }

  UB_DEVICE void poison() const { poison_scattered(block_, call_); }
};

using ScatterPacketKernel = PacketKernel<Moving<>, ScatterPacketSteps>;
using TwoShotScatterKernel = RoundsKernel<Moving<>, ScatterSteps>;

namespace collective {

/// Each rank gets its own part of the root's input.
struct Scatter : Plain<Scatter, GatherCall> {
  static constexpr Traits traits{.name = "scatter",
                                 .id = Collective::scatter,
                                 .input = Holds::whole_at_root,
                                 .output = Holds::part};

  using Algorithms = List<OneExchange<ScatterPacketKernel>, TwoShotOfParts<TwoShotScatterKernel>>;
};

}  // namespace collective
}  // namespace ub::detail
