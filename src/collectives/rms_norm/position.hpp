#pragma once

#include "collectives/rms_norm/parameters.hpp"

namespace ub::detail {

/// Where a lane's fragment of a strip is.
struct Position {
  std::size_t at;        ///< Where it is in the input, in bytes.
  std::uint32_t offset;  ///< And in its row.
  std::uint32_t bytes;   ///< How much of it exists.

  /// In the strip that is `count` further on, in a row that counts up to byte `end`.
  [[nodiscard]] UB_DEVICE Position after(std::uint32_t count, std::uint32_t end) const {
    const std::uint32_t next = offset + count * strip_bytes;
    return {at + std::size_t{count} * strip_bytes, next,
            next < end ? least(end - next, fragment_bytes) : 0};
  }
};

/// The bytes of some columns, in a row of any slot but the scales.
UB_DEVICE Range span_of(const Epilogue& epilogue, int which, std::size_t begin, std::size_t end) {
  const std::uint32_t nibbles = 2 * epilogue.pitches[which] / epilogue.hidden;
  return {begin * nibbles / 2, end * nibbles / 2};
}

/// For the strip that starts at byte `strip`, in a row that counts up to byte `end`.
UB_DEVICE Position position_of(const Epilogue& epilogue, std::uint32_t row, std::uint32_t strip,
                               std::uint32_t end) {
  const std::uint32_t offset = strip + own_lane() * fragment_bytes;
  return Position{std::size_t{row} * epilogue.pitches[slot::input] + offset, offset, 0}.after(0,
                                                                                              end);
}

/// Calls `visit(strip, place)` for each of this worker's strips of a row, by its first byte.
template <class Block, class Visit>
UB_DEVICE void for_each_own_strip(const Block& block, const Epilogue& epilogue, Visit visit) {
  const std::uint32_t stride = block.threads() / worker_lanes * strip_bytes;
  UB_NO_UNROLL
  for (std::uint32_t strip = own_worker(block) * strip_bytes, place = 0;
       strip < epilogue.pitches[slot::input]; strip += stride) {
    visit(strip, place++);
  }
}

}  // namespace ub::detail
