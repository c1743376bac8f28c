#pragma once

// How a block takes this rank's rows in the two-shot in which owners finish them. A first pass over
// a row gives the new residual and the strips' statistics, and keeps the products. The second pass
// scales those.

#include "collectives/rms_norm/direct_route.hpp"
#include "collectives/rms_norm/held_row.hpp"
#include "collectives/rms_norm/row_meeting.hpp"

namespace ub::detail {

template <class V, class Block>
class RowPasses {
  using Format = typename V::Format;

 public:
  UB_DEVICE RowPasses(Block& block, const NormCall& call, Exchange<Block>& exchange,
                      const WarpTile& tile, HeldRow<Format, Block>& held)
      : block_(block),
        call_(call),
        exchange_(exchange),
        tile_(tile),
        held_(held),
        norm_(call),
        route_(block.scratch(), call) {}

  /// Does those of the rows that are the block's. Every thread must call it.
  UB_DEVICE void run(std::uint32_t first_row, std::uint32_t rows) {
    const float global_scale = norm_.load_global_scale();
    UB_NO_UNROLL
    for (std::uint32_t start = tile_.first_row, iteration = 0; start < rows;
         start += call_.row_plan.rows_at_once, ++iteration) {
      const std::uint32_t number = start + tile_.row_in_block;
      const bool has_work = number < rows && tile_.has_strips();
      const RowMeeting meeting(block_, call_, exchange_, tile_, number, iteration);
      if (has_work) first_pass(first_row + number, meeting);
      meeting.sync();
      if (has_work) second_pass(first_row + number, norm_.scales(global_scale, meeting));
    }
  }

 private:
  [[nodiscard]] UB_DEVICE Position position_at(std::uint32_t row, std::uint32_t strip) const {
    return position_of(call_.epilogue, row, strip, tile_.end);
  }

  UB_DEVICE void first_pass(std::uint32_t row, const RowMeeting<Block>& meeting) {
    UB_NO_UNROLL
    for (std::uint32_t first = tile_.begin, place = 0; first < tile_.end; first += strip_bytes) {
      const Position position = position_at(row, first);
      const auto fetched = route_.fetch(position);
      const Fragment weights = norm_.load_weights(position);
      const Fragment residual = route_.new_residual(position, fetched);
      const Values<Format> values = decode_fragment<Format>(residual);
      const Values<Format> products = norm_.products(position, values, weights);
      held_.put(place++, products);
      meeting.put(first / strip_bytes, norm_.statistics_of_strip(values, [&] { return products; }));
      route_.put_residual(position, residual);
    }
  }

  UB_DEVICE void second_pass(std::uint32_t row, const RowScales& scales) {
    with_quantization(call_.epilogue, [&](auto quantization) {
      Position position = position_at(row, tile_.begin);
      UB_NO_UNROLL
      for (std::uint32_t strip = tile_.begin, place = 0; strip < tile_.end; strip += strip_bytes) {
        norm_.finish(quantization, row, position, held_.get(place++), scales, route_);
        position = position.after(1, tile_.end);
      }
    });
    if (tile_.begin == 0) norm_.finish_row(row, scales, route_);
  }

  Block& block_;
  const NormCall& call_;
  Exchange<Block>& exchange_;
  const WarpTile& tile_;
  HeldRow<Format, Block>& held_;
  Norm<Format, V::is_fast_path> norm_;
  DirectRoute<V> route_;
};

}  // namespace ub::detail
