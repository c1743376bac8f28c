#pragma once

#include "protocol/block/workers.hpp"

namespace ub::detail {

/// Deals copies out among a block's workers, in pieces. Every thread makes the same calls.
template <class Block>
class CopyDealer {
 public:
  UB_DEVICE explicit CopyDealer(const Block& block)
      : workers_(block.threads() / worker_lanes), turn_(own_worker(block)) {}

  UB_DEVICE void copy(std::byte* to, const std::byte* from, std::size_t bytes) {
    constexpr std::size_t piece_bytes = is_cuda ? 8 << 10 : 256 << 10;
    const std::size_t pieces = divide_up(bytes, piece_bytes);
    UB_NO_UNROLL
    for (; turn_ < pieces; turn_ += workers_) {
      const Range piece = Range{0, bytes}.nth(turn_, piece_bytes);
      copy_as_worker<Block>(to + piece.begin, from + piece.begin,
                            static_cast<std::uint32_t>(piece.size()));
    }
    turn_ -= pieces;
  }

 private:
  std::size_t workers_;
  std::size_t turn_;  ///< Other workers take so many pieces before this one's next.
};

}  // namespace ub::detail
