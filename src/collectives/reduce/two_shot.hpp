#pragma once

// The two-shot all-reduce: each rank reduces one slice straight from every rank's input, and writes
// it straight to every rank's output. Reduce-scatter is its first half, and reduce writes only to
// the root.

#include "collectives/reduce/parameters.hpp"
#include "protocol/byte_steps.hpp"

namespace ub::detail {

template <class V, class Block>
class ReduceSteps : public ByteSteps<ReduceSteps<V, Block>, Block, ReduceCall> {
  using Base = ByteSteps<ReduceSteps, Block, ReduceCall>;
  using Base::block_, Base::call_;

 public:
  using Base::Base;

  [[nodiscard]] UB_DEVICE Range piece_of(int rank) const {
    return call_.scatters ? this->piece_in_part_of(rank) : this->slice_of(rank);
  }

  UB_DEVICE void work(Exchange<Block>& /*exchange*/, Range part) const {
    Targets targets = call_.targets;
    // Where every peer pulls, the next rank's target is the one copy that they all read.
    if ((this->peers_that_pull() | 1U << call_.team.rank) == call_.team.all_ranks()) {
      targets.count = least(targets.count, 2);
    }
    block_.reduce(reduction_of<V>(call_), part, targets);
  }

  UB_DEVICE void poison() const {
    poison_range(block_, call_, call_.output(), this->block_range());
  }
};

/// A reduce-scatter whose parts differ. The blocks divide the largest.
template <class V, class Block>
class UnevenReduceSteps : public ByteSteps<UnevenReduceSteps<V, Block>, Block, UnevenReduceCall> {
  using Base = ByteSteps<UnevenReduceSteps, Block, UnevenReduceCall>;
  using Base::block_, Base::call_;

 public:
  using Base::Base;
  static constexpr bool has_short_calls = false;

  [[nodiscard]] UB_DEVICE Range piece_of(int rank) const { return this->piece_in(part_of(rank)); }

  UB_DEVICE void work(Exchange<Block>& /*exchange*/, Range part) const {
    if (part.size() != 0) block_.reduce(reduction_of<V>(call_), part, {call_.team.rank, 1});
  }

  UB_DEVICE void poison() const {
    poison_range(block_, call_, call_.output(),
                 this->block_range().below(part_of(call_.team.rank).size()));
  }

 private:
  [[nodiscard]] UB_DEVICE Range part_of(int rank) const {
    return {call_.part_starts[rank], call_.part_starts[rank + 1]};
  }
};

using TwoShotReduceKernel = RoundsKernel<Reducing, ReduceSteps>;
using UnevenReduceKernel = RoundsKernel<ReducingByAnyOp<UnevenReduceCall>, UnevenReduceSteps>;

}  // namespace ub::detail
