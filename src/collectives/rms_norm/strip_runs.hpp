#pragma once

#include "collectives/rms_norm/position.hpp"

namespace ub::detail {

/// A strip of the matrix, as one lane sees it.
struct Strip {
  std::uint32_t index;  ///< Counted through all rows.
  std::uint32_t row;
  Position position;
};

/// A worker's strips in the fused call by packets: a run of those that other ranks own, and a run
/// of this rank's. The two kinds are dealt from opposite ends, so that with few strips no worker
/// has both. Peers wait for this rank's, so they go to the first workers, which have no role.
class StripRuns {
 public:
  template <class Block>
  UB_DEVICE StripRuns(const Block& block, const NormCall& call) : call_(call) {
    const RowPlan& plan = call.row_plan;
    const std::uint32_t worker = own_worker(block);
    if (worker >= plan.active_workers.value) return;
    // Neighbours are in different blocks, since a multiprocessor's link is slow.
    const std::uint32_t number = worker * call.plan.grid + block.index();
    const std::uint32_t from_end = plan.active_workers.value * call.plan.grid - 1 - number;
    const std::uint32_t all_others = call.epilogue.rows * plan.strips.value - all_owned();
    first_other_ = least(from_end * plan.other_run, all_others);
    others_ = least(plan.other_run, all_others - first_other_);
    first_own_ = least(number * plan.own_run, all_owned());
    owned_ = least(plan.own_run, all_owned() - first_own_);
  }

  [[nodiscard]] UB_DEVICE std::uint32_t others() const { return others_; }
  [[nodiscard]] UB_DEVICE std::uint32_t owned() const { return owned_; }
  [[nodiscard]] UB_DEVICE std::uint32_t size() const { return others_ + owned_; }

  [[nodiscard]] UB_DEVICE Strip other(std::uint32_t i) const { return strip_at(index_of_other(i)); }
  [[nodiscard]] UB_DEVICE Strip own(std::uint32_t i) const { return strip_at(index_of_own(i)); }
  /// This rank's come first, since they are ready first.
  [[nodiscard]] UB_DEVICE Strip any(std::uint32_t i) const {
    return strip_at(i < owned_ ? index_of_own(i) : index_of_other(i - owned_));
  }

 private:
  [[nodiscard]] UB_DEVICE std::uint32_t all_owned() const {
    return call_.epilogue.owned_rows * call_.row_plan.strips.value;
  }
  [[nodiscard]] UB_DEVICE std::uint32_t own_start() const {
    return call_.epilogue.first_owned * call_.row_plan.strips.value;
  }
  [[nodiscard]] UB_DEVICE std::uint32_t index_of_own(std::uint32_t i) const {
    return own_start() + first_own_ + i;
  }
  [[nodiscard]] UB_DEVICE std::uint32_t index_of_other(std::uint32_t i) const {
    return first_other_ + i + (first_other_ + i < own_start() ? 0 : all_owned());
  }

  [[nodiscard]] UB_DEVICE Strip strip_at(std::uint32_t index) const {
    const SmallDivisor& strips = call_.row_plan.strips;
    const std::uint32_t row = strips.quotient(index);
    return {index, row,
            position_of(call_.epilogue, row, strips.remainder(index) * strip_bytes,
                        call_.epilogue.pitches[slot::input])};
  }

  const NormCall& call_;
  std::uint32_t first_other_ = 0;
  std::uint32_t others_ = 0;
  std::uint32_t first_own_ = 0;
  std::uint32_t owned_ = 0;
};

}  // namespace ub::detail
