#pragma once

// How two-shot algorithms within a node treat memory that peers have not mapped.
//
// A rank's staging area has a section for each rank:
// - A peer *pushes* there the piece of its input that this rank works on. The section is read only
//   before a closing barrier, so it is free as soon as a call starts, before any header has come.
// - This rank leaves its results in its own section, and after the closing barrier peers *pull*
//   them straight into their outputs. It writes there again only after their next barrier or their
//   next call's headers.
// - Or it writes each peer's results over what that peer has pushed. That takes more stores, but
//   between CPUs half as many cache lines change hands. Only that peer pulls them, and it has done
//   so by the time that it pushes again.
// - A call of two kernels keeps the first one's result in this rank's own section. That too is
//   written only after the peers' headers.
//
// So each byte crosses a link as often as in the heap, and no rank copies a buffer in or out.

#include "protocol/block/workers.hpp"

namespace ub::detail {

struct Copy {
  std::byte* to;
  const std::byte* from;
  std::size_t bytes;  ///< A section has less than 2 GiB.
};

/// Makes `copy_of(peer)` for every peer. The workers divide the peers among them, so that all links
/// are busy at once, and a small copy costs one round trip in all.
template <class Block, class CopyOf>
UB_DEVICE void copy_for_each_peer(const Block& block, const Team& team, CopyOf copy_of) {
  const auto workers = static_cast<std::uint32_t>(block.threads() / worker_lanes);
  const auto peers = static_cast<std::uint32_t>(team.size - 1);
  const std::uint32_t ways = most(workers / most(peers, 1U), 1U);
  UB_NO_UNROLL
  for (std::uint32_t task = own_worker(block); task < peers * ways; task += workers) {
    const Copy copy = copy_of(team.peer_of_step(static_cast<int>(task % peers)));
    const std::uint32_t strips =
        divide_up(static_cast<std::uint32_t>(copy.bytes), ways * strip_bytes);
    const Range mine = Range{0, copy.bytes}.nth(task / peers, std::size_t{strips} * strip_bytes);
    if (mine.size() == 0) continue;
    copy_as_worker<Block>(copy.to + mine.begin, copy.from + mine.begin,
                          static_cast<std::uint32_t>(mine.size()));
  }
}

}  // namespace ub::detail
