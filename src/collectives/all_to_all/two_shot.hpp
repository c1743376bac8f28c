#pragma once

#include "collectives/gather/parameters.hpp"
#include "protocol/block/copy_dealer.hpp"

namespace ub::detail {

/// Each rank writes each of its parts straight to the output of that part's rank.
template <class V, class Block>
class AllToAllSteps : public ByteSteps<AllToAllSteps<V, Block>, Block, GatherCall> {
  using Base = ByteSteps<AllToAllSteps, Block, GatherCall>;
  using Base::block_, Base::call_;

 public:
  using Base::Base;

  [[nodiscard]] UB_DEVICE Range piece_of(int rank) const { return this->piece_in_part_of(rank); }

  UB_DEVICE void work(Exchange<Block>& /*exchange*/, Range part) const {
    const Team& team = call_.team;
    const auto& buffers = block_.scratch().buffers;
    CopyDealer dealer(block_);
    UB_NO_UNROLL
    for (int step = 0; step < team.size && part.size() != 0; ++step) {
      const int rank = team.peer_of_step(step);  // The last step's is this rank.
      dealer.copy(buffers[slot::output][rank] + part.begin,
                  buffers[slot::input][team.rank] + rank * call_.bytes + part.begin, part.size());
    }
  }

  UB_DEVICE void poison() const { poison_parts(block_, call_); }
};

using TwoShotAllToAllKernel = RoundsKernel<Moving<>, AllToAllSteps>;

}  // namespace ub::detail
