#pragma once

#include "collectives/rms_norm/epilogue.hpp"
#include "collectives/rms_norm/warp_tile.hpp"
#include "protocol/exchange.hpp"

namespace ub::detail {

/// How the workers that share a row pass its strips' statistics to each other. Within a block they
/// go through shared memory. Blocks that share a row have no other row, and use packets.
template <class Block>
class RowMeeting {
 public:
  /// The row is number `row` of those that this rank norms, in the block's `iteration`.
  UB_DEVICE RowMeeting(Block& block, const NormCall& call, Exchange<Block>& exchange,
                       const WarpTile& tile, std::uint32_t row, std::uint32_t iteration)
      : block_(block),
        call_(call),
        exchange_(exchange),
        // A quick worker starts on its next row while others still read this one's statistics.
        shared_(block.template shared<SharedStatistics>().of[iteration % 2] +
                tile.row_in_block * call.row_plan.strips.value),
        first_packet_(row * call.row_plan.strips.value) {}

  UB_DEVICE void put(std::uint32_t strip, RowStatistics statistics) const {
    if (own_lane() != 0) return;
    const auto word = bits_as<Word>(statistics);
    shared_[strip] = word;
    // A communicator that is asleep has no packets of its own.
    if (spans_blocks() && exchange_.ok())
      store_packet(packet(strip), pack(word, exchange_.stamp()));
  }

  /// Comes between the puts and the reads. Every thread of the block must call it.
  UB_DEVICE void sync() const {
    if (!spans_blocks()) block_.sync();
  }

  /// A strip's statistics, for `Norm::scales`. After a failure they are NaN.
  UB_DEVICE Word operator()(std::uint32_t strip) const {
    if (!spans_blocks()) return shared_[strip];
    // The other blocks are resident, as all of a call's are.
    Packet found{};
    const bool has_come = exchange_.await(Awaited::results, [&] {
      found = load_packet(packet(strip));
      return has_stamp(found, exchange_.stamp()) ? 0U : 1U << call_.team.rank;
    });
    return has_come ? payload_of(found) : F32::nan;
  }

 private:
  [[nodiscard]] UB_DEVICE bool spans_blocks() const { return call_.row_plan.spans_blocks(); }
  [[nodiscard]] UB_DEVICE Packet* packet(std::uint32_t strip) const {
    return exchange_.inbox(call_.team.rank) + (first_packet_ + strip);
  }

  Block& block_;
  const NormCall& call_;
  Exchange<Block>& exchange_;
  Word* shared_;
  std::uint32_t first_packet_;
};

}  // namespace ub::detail
