#pragma once

#include "collectives/rms_norm/position.hpp"

namespace ub::detail {

/// A worker's place where blocks take whole rows, or share one. It has the same run of strips of
/// every row that it takes.
struct WarpTile {
  template <class Block>
  UB_DEVICE WarpTile(const Block& block, const NormCall& call) {
    const RowPlan& plan = call.row_plan;
    const std::uint32_t worker = own_worker(block);
    const std::uint32_t part_bytes = plan.strips_per_block * strip_bytes;
    first_row = plan.blocks_per_row.quotient(block.index()) * plan.rows_per_block;
    row_in_block = plan.active_workers.quotient(worker);
    block_begin = plan.blocks_per_row.remainder(block.index()) * part_bytes;
    block_end = least(block_begin + part_bytes, call.epilogue.pitches[slot::input]);
    begin =
        block_begin + plan.active_workers.remainder(worker) * plan.strips_per_worker * strip_bytes;
    end = least(begin + plan.strips_per_worker * strip_bytes, block_end);
  }

  [[nodiscard]] UB_DEVICE bool has_strips() const { return begin < end; }

  /// Calls `visit(row, strip)` for the worker's strips of some rows, each by its first byte.
  template <class Visit>
  UB_DEVICE void for_each_strip(const RowPlan& plan, Range rows, Visit visit) const {
    UB_NO_UNROLL
    for (std::size_t row = rows.begin + first_row + row_in_block; row < rows.end;
         row += plan.rows_at_once) {
      UB_NO_UNROLL
      for (std::uint32_t strip = begin; strip < end; strip += strip_bytes) {
        visit(static_cast<std::uint32_t>(row), strip);
      }
    }
  }

  std::uint32_t first_row;  ///< Of the block.
  std::uint32_t row_in_block;
  // In bytes of the input's rows.
  std::uint32_t block_begin;
  std::uint32_t block_end;
  std::uint32_t begin;
  std::uint32_t end;
};

}  // namespace ub::detail
