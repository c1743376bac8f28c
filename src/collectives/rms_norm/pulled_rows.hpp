#pragma once

#include "collectives/rms_norm/own_buffers.hpp"

namespace ub::detail {

/// A block's run of each owner's rows, in the two-shot that sends the new residual.
struct BlockRows {
  const NormCall& call;
  int block;

  [[nodiscard]] UB_DEVICE Range of(int owner) const {
    return call.shards.of(owner).nth(block, call.pull_plan.block_rows);
  }
  [[nodiscard]] UB_DEVICE Range of(int owner, Range round) const {
    const Range rows = of(owner);
    return round.below(rows.size()).moved_by(rows.begin);
  }
  /// Where a round's rows are in a section of a staging area.
  [[nodiscard]] UB_DEVICE std::byte* place(int owner, int other) const {
    // NOLINTNEXTLINE(bugprone-implicit-widening-of-multiplication-result): a section is small
    return call.team.section(owner, other) + block * call.pull_plan.block_bytes;
  }
  /// Their RowScales, which follow them in the owner's own section.
  [[nodiscard]] UB_DEVICE Word* scales(int owner) const {
    return reinterpret_cast<Word*>(place(owner, owner) + call.pull_plan.scales_offset);
  }
};

/// Pulls a round's new residuals from their owners' staging areas, and finishes them into this
/// rank's own buffers. Their scales come with them, so the workers need not meet. Each takes a run
/// of strips at a time. The owners take turns row by row, so that all links are busy.
template <class V, class Block>
UB_DEVICE void pull_rows(const Block& block, const BlockRows& rows, Range round) {
  const NormCall& call = rows.call;
  const PullPlan& plan = call.pull_plan;
  const Norm<typename V::Format, V::is_fast_path> norm(call);
  const std::uint32_t pitch = call.epilogue.pitches[slot::input];
  const auto first_row = static_cast<std::uint32_t>(round.begin) + rows.block * plan.block_rows;
  const auto tasks = static_cast<std::uint32_t>(round.size()) * plan.ranks.value * plan.runs.value;
  UB_NO_UNROLL
  for (std::uint32_t task = own_worker(block); task < tasks;
       task += block.threads() / worker_lanes) {
    const std::uint32_t turn = plan.runs.quotient(task);
    const std::uint32_t in_round = plan.ranks.quotient(turn);
    const auto owner = static_cast<int>(plan.ranks.remainder(turn + call.team.rank));
    const Range shard = call.shards.of(owner);
    const std::uint32_t row = static_cast<std::uint32_t>(shard.begin) + first_row + in_round;
    if (row >= shard.end) continue;

    const std::uint32_t begin = plan.runs.remainder(task) * PullPlan::run_strips * strip_bytes;
    const Position first = position_of(call.epilogue, row, begin, pitch);
    // NOLINTNEXTLINE(bugprone-implicit-widening-of-multiplication-result): a section is small
    const std::byte* from = rows.place(owner, owner) + in_round * pitch;
    const auto scales = bits_as<RowScales>(load_uncached(rows.scales(owner) + in_round));
    Fragment residuals[PullPlan::run_strips];
    Fragment weights[PullPlan::run_strips];
    UB_UNROLL
    for (std::uint32_t d = 0; d < PullPlan::run_strips; ++d) {
      const Position position = first.after(d, pitch);
      residuals[d] = load_fragment<V::is_fast_path>(from, position.offset, position.bytes);
      weights[d] = norm.load_weights(position);
    }
    UB_UNROLL
    for (std::uint32_t d = 0; d < PullPlan::run_strips; ++d) {
      if (begin + d * strip_bytes >= pitch) break;
      finish_own_strip(norm, row, first.after(d, pitch), residuals[d], weights[d], scales);
    }
  }
}

}  // namespace ub::detail
