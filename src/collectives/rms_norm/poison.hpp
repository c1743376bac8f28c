#pragma once

// After a failure, a block marks its part of the output as unfinished.

#include "collectives/rms_norm/position.hpp"
#include "collectives/rms_norm/scales.hpp"

namespace ub::detail {

/// A worker's strip, which starts at byte `strip` of the input's row. FP4 has no NaN, but its
/// scales do.
UB_DEVICE_OUT_OF_LINE void poison_strip(const NormCall& call, std::uint32_t row,
                                        std::uint32_t strip) {
  constexpr Word narrow_nan = 0x7f7f7f7f7f7f7f7f;
  const Epilogue& epilogue = call.epilogue;
  const std::uint32_t width = epilogue.pitches[slot::input] / epilogue.hidden;
  const std::uint32_t begin = strip / width;
  const std::uint32_t end = least(begin + strip_bytes / width, epilogue.hidden);
  const auto lane = static_cast<int>(own_lane());
  UB_NO_UNROLL
  for (int which = slot::output; which < slot::scales; ++which) {
    const bool is_residual = which == slot::residual_out;
    if (call.buffers[which] == nullptr || (is_residual && !epilogue.holds_residual(row))) continue;
    const Range span = span_of(epilogue, which, begin, end);
    const std::size_t at =
        std::size_t{row} * epilogue.pitches[which] - (is_residual ? epilogue.residual_skip : 0);
    fill_with_poison(call.buffers[which] + at + span.begin, span.size(),
                     which == slot::quantized ? narrow_nan : call.poison, lane, worker_lanes);
  }
  const Range groups = groups_in(epilogue, begin, end);
  // Either way, a NaN: the low byte of a float's is that of E8M0.
  const bool is_narrow = epilogue.quantization == Quantization::nvfp4;
  UB_NO_UNROLL
  for (std::size_t group = groups.begin + lane; group < groups.end; group += worker_lanes) {
    store_own_scale(call, row, static_cast<std::uint32_t>(group),
                    is_narrow ? static_cast<std::uint32_t>(narrow_nan) : F32::nan);
  }
}

/// Whole rows, by all workers of a block.
template <class Block>
UB_DEVICE void poison_rows(const Block& block, const NormCall& call, Range rows) {
  UB_NO_UNROLL
  for (auto row = static_cast<std::uint32_t>(rows.begin); row < rows.end; ++row) {
    for_each_own_strip(block, call.epilogue, [&](std::uint32_t strip, std::uint32_t /*place*/) {
      poison_strip(call, row, strip);
    });
  }
}

}  // namespace ub::detail
