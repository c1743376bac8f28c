#pragma once

// After a failure, a block marks its part of the output as unfinished.

#include "collectives/kernel/call.hpp"
#include "collectives/kernel/scales.hpp"
#include "collectives/kernel/unaligned.hpp"
#include "collectives/kernel/workers.hpp"

namespace ub::detail {

template <class Block>
UB_KERNEL void spoil_reduction(Block& block, const Call& call) {
  const Range range = call.range_of_block(block.index());
  fill_with_nan(call.output() + range.begin, range.size(), call.nan, block.thread(),
                block.threads());
}

/// For a gather or a broadcast. A part that was in place from the start is finished.
template <class Block>
UB_KERNEL void spoil_gather(Block& block, const Call& call) {
  UB_NO_UNROLL
  for (int rank = 0; rank < call.team.size; ++rank) {
    const Range part = call.part_of(rank);
    std::byte* to = call.output() + part.begin;
    if (rank == call.team.rank && to == call.input()) continue;
    const Range range = call.range_of_block(block.index()).below(part.size());
    fill_with_nan(to + range.begin, range.size(), call.nan, block.thread(), block.threads());
  }
}

/// For the fused call: the worker's strips of those among `rows` that are in its slot. FP4 has no
/// NaN, but its scales do.
UB_KERNEL_OUT_OF_LINE void spoil_rows(Seat seat, const Call& call, Range rows) {
  constexpr Word narrow_nan = 0x7f7f7f7f7f7f7f7f;
  const Epilogue& epilogue = call.epilogue;
  const Range owned = call.shares.of(call.team.rank);
  const std::uint32_t width = epilogue.pitches[side::input] / epilogue.hidden;
  const auto lane = static_cast<int>(own_lane());
  const auto spoil_strip = [&](std::size_t row, std::uint32_t begin, std::uint32_t end) {
    UB_NO_UNROLL
    for (int which = side::output; which < side::scales; ++which) {
      const bool is_shard = which == side::residual_out && epilogue.is_sharded;
      if (call.buffers[which] == nullptr) continue;
      if (is_shard && (row < owned.begin || row >= owned.end)) continue;
      const Spot span = span_of(epilogue, which, begin, end);
      const std::size_t at = (is_shard ? row - owned.begin : row) * epilogue.pitches[which];
      fill_with_nan(call.buffers[which] + at + span.offset, span.bytes,
                    which == side::quantized ? narrow_nan : call.nan, lane, worker_lanes);
    }
    const Range groups = groups_in(epilogue, begin, end);
    UB_NO_UNROLL
    for (std::size_t group = groups.begin + lane; group < groups.end; group += worker_lanes) {
      const bool is_narrow = epilogue.quantization == Quantization::nvfp4;
      store_scale(call, row, static_cast<std::uint32_t>(group),
                  is_narrow ? static_cast<std::uint32_t>(narrow_nan) : F32::nan);
    }
  };
  UB_NO_UNROLL
  for (std::size_t row = rows.begin + seat.first_slot + seat.row_in_block; row < rows.end;
       row += call.plan.rows.slots) {
    UB_NO_UNROLL
    for (std::uint32_t strip = seat.begin; strip < seat.end; strip += seat.stride) {
      spoil_strip(row, strip / width, least(strip + strip_bytes, seat.end) / width);
    }
  }
}

}  // namespace ub::detail
