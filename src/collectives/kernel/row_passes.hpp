#pragma once

// How a block takes its rows in the fused two-shot. A first pass over a row gives the new residual
// and the strips' measures, and keeps the products. The second pass scales those.
//
// A worker has one strip's loads in flight. Loading ahead takes the registers of a second worker,
// which hides the waits better.

#include "collectives/kernel/direct_route.hpp"
#include "collectives/kernel/epilogue.hpp"
#include "collectives/kernel/held_row.hpp"
#include "collectives/kernel/seat.hpp"

namespace ub::detail {

template <class Format, class Unrolled, class Block>
class RowPasses {
 public:
  UB_KERNEL RowPasses(Block& block, const Call& call, Exchange<Block>& exchange, const Seat& seat,
                      HeldRow<Format, Block>& held)
      : block_(block),
        call_(call),
        exchange_(exchange),
        seat_(seat),
        held_(held),
        norm_(call),
        route_(block.scratch(), call) {}

  /// Does those of the `rows` from `first` on that are in the block's slots.
  UB_KERNEL void run(std::uint32_t first, std::uint32_t rows) {
    const RowPlan& plan = call_.plan.rows;
    const float global_scale = norm_.load_global_scale();
    UB_NO_UNROLL
    for (std::uint32_t slot = seat_.first_slot, turn = 0; slot < rows; slot += plan.slots, ++turn) {
      const std::uint32_t number = slot + seat_.row_in_block;
      const bool has_work = number < rows && seat_.begin < seat_.end;
      // Within a block, measures go through its scratch. A quick worker starts on its next row
      // while others still read them. Blocks that share a row have no other, and use cells.
      Word* measures = block_.scratch().measures[turn % 2] + seat_.row_in_block * plan.strips.value;
      const std::uint32_t first_cell = number * plan.strips.value;
      if (has_work) first_pass(first + number, measures, first_cell);
      if (!spans_blocks()) block_.sync();
      if (!has_work) continue;
      second_pass(first + number, norm_.scales(global_scale, [&](std::uint32_t strip) {
        return spans_blocks() ? receive(first_cell + strip) : measures[strip];
      }));
    }
  }

 private:
  [[nodiscard]] UB_KERNEL bool spans_blocks() const {
    return call_.plan.rows.blocks_per_row.value > 1;
  }
  [[nodiscard]] UB_KERNEL Cell* cell(std::uint32_t index) const {
    return exchange_.inbox(call_.team.rank) + index;
  }
  [[nodiscard]] UB_KERNEL Spot spot_at(std::uint32_t row, std::uint32_t strip) const {
    return spot_of(call_.epilogue, row, strip, seat_.end);
  }

  UB_KERNEL void first_pass(std::uint32_t row, Word* measures, std::uint32_t first_cell) {
    UB_NO_UNROLL
    for (std::uint32_t first = seat_.begin, place = 0; first < seat_.end; first += strip_bytes) {
      const Spot spot = spot_at(row, first);
      const auto inputs = route_.fetch(spot);
      const Piece old = norm_.load_residual(spot);
      const Piece weights = norm_.load_weights(spot);
      const Piece residual = norm_.new_residual(spot, route_.sum(spot, inputs), old);
      const Values<Format> values = decode_piece<Format>(residual);
      const Values<Format> products = norm_.products(spot, values, weights);
      held_.put(place++, products);
      const auto measure = bits_as<Word>(norm_.measure(values, products));
      if (own_lane() == 0) {
        const std::uint32_t strip = first / strip_bytes;
        measures[strip] = measure;
        if (spans_blocks()) store_cell(cell(first_cell + strip), pack(measure, exchange_.stamp()));
      }
      // A whole residual goes to every rank, and a shard stays here.
      if (call_.extents[side::residual_out] != 0) {
        route_.put(side::residual_out, spot.at, spot.bytes, residual);
      } else {
        norm_.store_residual(spot, residual);
      }
    }
  }

  /// The other blocks are resident, as all of a call's are. After a failure it gives NaN.
  UB_KERNEL Word receive(std::uint32_t index) {
    Cell found{};
    const bool has_come = exchange_.await(Awaited::results, [&] {
      found = load_cell(cell(index));
      return has_stamp(found, exchange_.stamp()) ? 0U : 1U << call_.team.rank;
    });
    return has_come ? payload_of(found) : F32::nan;
  }

  UB_KERNEL void second_pass(std::uint32_t row, const RowScales& scales) {
    with_quantization(call_.epilogue, [&](auto quantization) {
      Spot spot = spot_at(row, seat_.begin);
      UB_NO_UNROLL
      for (std::uint32_t strip = seat_.begin, place = 0; strip < seat_.end; strip += strip_bytes) {
        norm_.finish(quantization, row, spot, held_.get(place++), scales, route_);
        spot = spot.after(1, seat_.end);
      }
    });
    if (seat_.begin == 0) norm_.finish_row(row, scales, route_);
  }

  Block& block_;
  const Call& call_;
  Exchange<Block>& exchange_;
  const Seat& seat_;
  HeldRow<Format, Block>& held_;
  Norm<Format, Unrolled::is_aligned> norm_;
  DirectRoute<Format, Unrolled> route_;
};

}  // namespace ub::detail
