#pragma once

#include "collectives/kernel/crossing/chunks.hpp"
#include "collectives/kernel/crossing/mail.hpp"
#include "collectives/kernel/crossing/owned_rows.hpp"

namespace ub::detail {

/// One step of the pipeline of a call across nodes. Step n sums chunk n within the node and sends
/// message n, and it reads message n - lag, with which it finishes that chunk of its own share.
///
/// A message is a record of results, then a partial sum. Either may be empty, and both ends of a
/// link know their sizes.
template <class Format, class Block>
class Step {
 public:
  UB_KERNEL Step(Block& block, const Call& call, const Crossing& crossing, const Mail<Block>& mail,
                 std::size_t number)
      : block_(block),
        call_(call),
        routes_(crossing.routes),
        itinerary_(crossing.itinerary),
        chunks_(block, call, crossing),
        mail_(mail),
        number_(number) {}

  /// Whether the block may go on. Every thread must call it. No output is written before message 0
  /// has come (rule 3).
  [[nodiscard]] UB_KERNEL bool run() const {
    const bool reads = number_ >= itinerary_.lag;
    if (reads && !mail_.receive(number_ - itinerary_.lag)) return false;
    sum_within_node();
    if (reads) {
      finish_own_chunk();
      take_results();
    }
    block_.sync();
    if (number_ < itinerary_.messages()) send();
    if (reads) share_within_node();
    return true;
  }

 private:
  [[nodiscard]] UB_KERNEL int me() const { return call_.team.rank; }
  [[nodiscard]] UB_KERNEL bool is_alone() const { return call_.team.size == 1; }
  /// Counterparts own the same share, so each gets every partial sum, and none needs results.
  [[nodiscard]] UB_KERNEL bool is_one_step() const {
    return call_.plan.algorithm == Algorithm::packet;
  }
  [[nodiscard]] UB_KERNEL Terms<Format> no_terms() const {
    return Terms<Format>({{}, call_.op, routes_.ranks});
  }
  [[nodiscard]] UB_KERNEL std::size_t input_bytes(Range chunk) const {
    return chunk.size() * itinerary_.pitches[side::input];
  }

  /// Of the parts of message `index` on a link.
  struct Parts {
    Range summed;
    Range finished;
    std::size_t partial_bytes;
    std::byte* partial;
    std::byte* record;
    std::size_t bytes;
  };

  [[nodiscard]] UB_KERNEL Parts parts_of(Rings::Way way, int link, std::size_t index) const {
    const Link& far = routes_.links[link];
    const bool is_out = way == Rings::out;
    Parts parts{};
    if (itinerary_.sends_partials && (is_out ? far.is_served : far.is_delegate)) {
      parts.summed = chunks_.of(is_out ? far.seat : me(), index);
    }
    if (itinerary_.sends_results && (is_out ? far.is_delegate : far.is_served)) {
      parts.finished = chunks_.of(is_out ? me() : far.seat, index, itinerary_.delay);
    }
    const bool is_raw = is_out ? is_alone() : far.is_alone;
    parts.partial_bytes = input_bytes(parts.summed) * (is_raw ? 1 : itinerary_.widening);
    std::byte* end = mail_.end_of(way, link, index);
    parts.partial = end - round_up(parts.partial_bytes, sizeof(Cell));
    parts.record = parts.partial - itinerary_.section(side::total, parts.finished.size());
    parts.bytes = end - parts.record;
    return parts;
  }

  /// This node's part of a chunk of this rank's share is its input, or else in the tray.
  [[nodiscard]] UB_KERNEL bool uses_tray() const {
    if (call_.operation == Operation::broadcast) return itinerary_.root != me();
    return itinerary_.sends_partials && !is_alone();
  }
  [[nodiscard]] UB_KERNEL Place held(std::size_t index) const {
    if (!uses_tray()) return chunks_.own(side::input);
    return {routes_.trays[block_.index()].held[index % 3], true};
  }
  [[nodiscard]] UB_KERNEL std::byte* start_of_held(std::size_t index) const {
    return chunks_.start(held(index), side::input, chunks_.of(me(), index));
  }

  UB_KERNEL void sum_to(std::byte* to, int owner) const {
    const Range chunk = chunks_.of(owner, number_);
    if (chunk.size() == 0) return;
    if (is_alone() || !itinerary_.sends_partials) {
      const int source = itinerary_.sends_partials ? me() : itinerary_.root;
      return chunks_.copy(side::input, chunk, {to, true},
                          chunks_.at_rank(source, owner, side::input, chunk));
    }
    Terms<Format> terms = no_terms();
    UB_NO_UNROLL
    for (int rank = 0; rank < call_.team.size; ++rank) {
      const Place input = chunks_.at_rank(rank, owner, side::input, chunk);
      terms.append({chunks_.start(input, side::input, chunk), false});
    }
    terms.store_partial(block_, to, input_bytes(chunk));
  }

  UB_KERNEL void sum_within_node() const {
    const int links = itinerary_.sends_partials && !is_one_step() ? routes_.rings.links : 0;
    UB_NO_UNROLL
    for (int link = uses_tray() ? -1 : 0; link < links; ++link) {
      if (link >= 0 && !routes_.links[link].is_served) continue;
      sum_to(link < 0 ? held(number_).data : parts_of(Rings::out, link, number_).partial,
             link < 0 ? me() : routes_.links[link].seat);
    }
  }

  UB_KERNEL void finish_own_chunk() const {
    const std::size_t index = number_ - itinerary_.lag;
    const Range chunk = chunks_.of(me(), index);
    if (chunk.size() == 0) return;
    if (!itinerary_.sends_partials) {
      return chunks_.copy(side::output, chunk, chunks_.own(side::output), held(index));
    }
    Terms<Format> terms = no_terms();
    UB_NO_UNROLL
    for (int node = 0; node < routes_.nodes; ++node) {
      const int link = routes_.delegate_links[node];
      terms.append(
          link < 0 ? Term{start_of_held(index), !is_alone()}
                   : Term{parts_of(Rings::in, link, index).partial, !routes_.links[link].is_alone});
    }
    if constexpr (std::is_same_v<typename Format::Number, float>) {
      if (call_.operation == Operation::all_reduce_rms_norm) {
        return norm_owned_rows(block_, call_, terms, chunk);
      }
    }
    terms.store_result(block_, chunks_.own(side::output).data + chunk.begin, chunk.size());
  }

  UB_KERNEL void take_results() const {
    UB_NO_UNROLL
    for (int link = 0; link < routes_.rings.links; ++link) {
      const Parts parts = parts_of(Rings::in, link, number_ - itinerary_.lag);
      chunks_.for_each_result([&](int which) {
        chunks_.copy(which, parts.finished, chunks_.own(which),
                     chunks_.packed(parts.record, which, parts.finished));
      });
    }
  }

  UB_KERNEL void send() const {
    UB_NO_UNROLL
    for (int link = 0; link < routes_.rings.links; ++link) {
      const Parts parts = parts_of(Rings::out, link, number_);
      if (is_one_step() && parts.partial_bytes != 0) {
        block_.copy(parts.partial, start_of_held(number_), parts.partial_bytes);
      }
      chunks_.for_each_result([&](int which) {
        chunks_.copy(which, parts.finished, chunks_.packed(parts.record, which, parts.finished),
                     itinerary_.sends_partials ? chunks_.own(which) : held(number_));
      });
    }
    mail_.post(number_, [&](int link) { return parts_of(Rings::out, link, number_).bytes; });
  }

  UB_KERNEL void share_within_node() const {
    UB_NO_UNROLL
    for (int owner = 0; owner < routes_.ranks; ++owner) {
      if (routes_.delegates[owner] != me()) continue;
      const Range chunk = chunks_.delivered(owner, number_);
      UB_NO_UNROLL
      for (int turn = 1; turn < call_.team.size && chunk.size() != 0; ++turn) {
        const int peer = (me() + turn) % call_.team.size;
        chunks_.for_each_result([&](int which) {
          chunks_.copy(which, chunk, chunks_.at_rank(peer, owner, which, chunk),
                       chunks_.own(which));
        });
      }
    }
  }

  Block& block_;
  const Call& call_;
  const Routes& routes_;
  const Itinerary& itinerary_;
  Chunks<Block> chunks_;
  const Mail<Block>& mail_;
  std::size_t number_;
};

}  // namespace ub::detail
