// What the fused call's algorithms cost, and how they cut it up.

#include <algorithm>
#include <numeric>

#include "collectives/rms_norm/all_reduce_rms_norm.hpp"

namespace ub::detail::collective {
namespace {

/// A multiprocessor has four schedulers, and a block is quickest with one warp for each.
constexpr std::size_t fewest_strips_per_block = 4;
/// With a WarpTile, a block's workers meet at each row, which takes about a third as long as a
/// strip.
constexpr std::size_t meetings_per_strip = 3;

std::uint32_t narrow(std::size_t value) { return static_cast<std::uint32_t>(value); }

/// What the busiest rank sends, where an owner sends each peer `result` bytes for each of its rows.
/// Owners may have a row more or less than each other, and either kind may be the busiest.
std::size_t most_sent(const NormCall& call, int ranks, std::size_t result) {
  const auto by_owner_of = [&](std::size_t owned) {
    return (call.epilogue.rows - owned) * call.epilogue.pitches[slot::input] +
           (ranks - 1) * owned * result;
  };
  return std::max(by_owner_of(call.shards.each), by_owner_of(call.shards.largest()));
}

/// Deals rows out to at most `budget` blocks, for a WarpTile. Where a block has several rows at
/// once, a worker has at most `strips_per_meeting` of each.
RowPlan deal_rows(const Planner& planner, const NormCall& call, int cuda_threads, std::size_t rows,
                  std::size_t budget, std::size_t strips_per_meeting = 4) {
  const std::size_t workers = planner.workers_per_block(cuda_threads);
  const std::size_t strips = call.row_plan.strips.value;
  rows = std::max<std::size_t>(rows, 1);

  // Few rows: one multiprocessor would be slow to move a whole one.
  const std::size_t strip_traffic = std::size_t{2} * strip_bytes * planner.world_size;
  const std::size_t most_blocks = divide_up(strips, std::min(fewest_strips_per_block, workers));
  std::size_t strips_per_block =
      divide_up(strips, std::clamp<std::size_t>(budget / rows, 1, most_blocks));
  if ((strips - strips_per_block) * strip_traffic < planner.sizing.row_sharing_gain ||
      rows * strips > planner.sizing.packet_capacity / sizeof(Word)) {
    strips_per_block = strips;
  }
  const std::size_t blocks_per_row = divide_up(strips, strips_per_block);

  // Narrow rows: a block takes several at once, unless the busiest would then end later.
  const auto time_with = [&](std::size_t at_once) {
    return divide_up(rows, at_once * budget) *
           (divide_up(strips, workers / at_once) * meetings_per_strip + 1);
  };
  std::size_t rows_per_block = 1;
  for (std::size_t more = 2; more <= workers && blocks_per_row == 1; ++more) {
    const bool fits = workers % more == 0 && strips * more <= workers * strips_per_meeting;
    if (fits && time_with(more) <= time_with(rows_per_block)) rows_per_block = more;
  }
  RowPlan plan{};
  plan.strips = SmallDivisor::of(strips);
  plan.active_workers = SmallDivisor::of(workers / rows_per_block);
  plan.blocks_per_row = SmallDivisor::of(blocks_per_row);
  plan.strips_per_block = narrow(strips_per_block);
  plan.strips_per_worker =
      narrow(divide_up<std::size_t>(strips_per_block, plan.active_workers.value));
  plan.rows_per_block = narrow(rows_per_block);
  plan.rows_at_once =
      narrow(std::min(divide_up(rows, rows_per_block), budget / blocks_per_row) * rows_per_block);
  return plan;
}

/// The blocks that have the rows of a plan from `deal_rows`.
int grid_of(const RowPlan& rows) {
  return static_cast<int>(rows.rows_at_once / rows.rows_per_block * rows.blocks_per_row.value);
}

/// A worker takes its strips one after another, so fewer blocks cannot keep up with a link.
std::size_t blocks_for_packets(const NormCall& call, std::size_t most_strips_per_block) {
  return divide_up(std::size_t{call.epilogue.rows} * call.row_plan.strips.value,
                   most_strips_per_block);
}

std::size_t runs_in_row(const NormCall& call) {
  return divide_up(call.row_plan.strips.value, PullPlan::run_strips);
}

ReduceCall sum_of(const NormCall& call) { return {call, false, {}}; }

void set_packet_plan(NormCall& call, const RowPlan& rows, int grid) {
  call.row_plan = rows;
  call.row_plan.longer_shard = SmallDivisor::of(call.shards.each + 1);
  call.row_plan.shorter_shard = SmallDivisor::of(call.shards.each);
  call.plan.algorithm = Algorithm::packet;
  call.plan.grid = grid;
}

}  // namespace

template <class S>
std::optional<Estimate> AllReduceRmsNorm::SumThenNorm<S>::estimate(const NormCall& call,
                                                                   int ranks) {
  if (ranks == 1 || !Kernel::takes(call)) return std::nullopt;
  std::optional<Estimate> estimate = S::estimate(sum_of(call), ranks);
  if (estimate) estimate->section_bytes = call.bytes;
  return estimate;
}

template <class S>
void AllReduceRmsNorm::SumThenNorm<S>::plan(NormCall& call, const Planner& planner) {
  ReduceCall sum = sum_of(call);
  S::plan(sum, planner);
  call.plan = sum.plan;
  call.form = Kernel::form_of(call);
  // On a GPU each row has a block. Those wait for no peer, so they need not all be resident.
  const std::uint32_t most_blocks =
      planner.sizing.backend == Backend::cuda ? max_grid : planner.max_blocks;
  call.plan.second_grid = static_cast<std::uint16_t>(std::min(call.epilogue.rows, most_blocks));
}

template <class S>
ReduceCall AllReduceRmsNorm::SumThenNorm<S>::split_off_sum(NormCall& call) {
  ReduceCall sum = sum_of(call);
  sum.buffers[slot::output] = call.buffers[slot::input] =
      call.team.section(call.team.rank, call.team.rank);
  call.plan.grid = call.plan.second_grid;
  return sum;
}

template struct AllReduceRmsNorm::SumThenNorm<AllReduce::OneShot>;
template struct AllReduceRmsNorm::SumThenNorm<AllReduce::TwoSteps>;

std::optional<Estimate> AllReduceRmsNorm::OneShot::estimate(const NormCall& call, int ranks) {
  if (ranks == 1) return std::nullopt;
  const std::size_t residuals = call.epilogue.is_sharded ? call.shards.largest() : 0;
  const std::size_t to_each_peer =
      (call.epilogue.rows + residuals) * call.row_plan.strips.value * strip_bytes;
  Estimate estimate = Estimate::by_packets({(ranks - 1) * to_each_peer, 1}, to_each_peer);
  estimate.blocks = blocks_for_packets(call, divide_up(64, ranks));
  return estimate;
}

void AllReduceRmsNorm::OneShot::plan(NormCall& call, const Planner& planner) {
  const RowPlan rows = deal_rows(planner, call, Kernel::cuda_threads_for(planner.world_size),
                                 call.epilogue.rows, planner.max_blocks, 1);
  set_packet_plan(call, rows, grid_of(rows));
}

std::optional<Estimate> AllReduceRmsNorm::TwoSteps::estimate(const NormCall& call, int ranks) {
  if (ranks == 1) return std::nullopt;
  // An owner sends the new residual, and a word of statistics for each strip.
  const std::size_t strips = call.row_plan.strips.value;
  const std::size_t result = call.epilogue.pitches[slot::input] + strips * sizeof(Word);
  const std::size_t to_each_peer =
      call.shards.largest() * strips * (std::size_t{2} * strip_bytes + sizeof(Word));
  Estimate estimate = Estimate::by_packets({most_sent(call, ranks, result), 2}, to_each_peer);
  estimate.blocks = blocks_for_packets(call, 32);
  return estimate;
}

void AllReduceRmsNorm::TwoSteps::plan(NormCall& call, const Planner& planner) {
  const std::size_t strips = call.row_plan.strips.value;
  const std::size_t all = call.epilogue.rows * strips;
  const std::size_t owned = call.epilogue.owned_rows * strips;
  const std::size_t workers = planner.workers_per_block(NormPacketKernel::cuda_threads);
  const std::size_t grid = std::clamp<std::size_t>(
      divide_up(all, std::min(fewest_strips_per_block, workers)), 1, planner.max_blocks);
  const std::size_t active_workers = std::clamp<std::size_t>(divide_up(all, grid), 1, workers);
  RowPlan rows{};
  rows.strips = SmallDivisor::of(strips);
  rows.active_workers = SmallDivisor::of(active_workers);
  rows.section_packets = narrow(call.shards.largest() * strips * strip_packets);
  rows.own_run = narrow(divide_up(owned, grid * active_workers));
  rows.other_run = narrow(divide_up(all - owned, grid * active_workers));
  set_packet_plan(call, rows, static_cast<int>(grid));
}

Estimate AllReduceRmsNorm::TwoShot::estimate(const NormCall& call, int ranks) {
  const std::size_t results =
      std::accumulate(call.extents + slot::output, std::end(call.extents), std::size_t{0});
  return Estimate::in_two_shots(
      {most_sent(call, ranks, results / std::max(call.epilogue.rows, 1U)), trips_to_move_twice});
}

void AllReduceRmsNorm::TwoShot::plan(NormCall& call, const Planner& planner) {
  // A row's outputs share one section, and its input has another.
  std::size_t staged_bytes[slot::total]{};
  for (int which = slot::output; which < slot::total; ++which) {
    if (call.extents[which] == 0) continue;
    staged_bytes[which] = round_up<std::size_t>(call.epilogue.pitches[which], sizeof(Vector));
  }
  const std::size_t whole_place = std::max<std::size_t>(
      std::reduce(staged_bytes, std::end(staged_bytes)), call.epilogue.pitches[slot::input]);

  // Every row that the grid has at once needs a place in the staging area, so that a row has its
  // block whoever stages.
  const std::size_t places = planner.section_bytes() / whole_place;
  const std::size_t budget = planner.max_blocks;
  const std::size_t owned = call.shards.largest();
  RowPlan rows = deal_rows(planner, call, Kernel::cuda_threads, owned,
                           owned <= places ? budget : std::min(budget, places));
  rows.rows_at_once = narrow(
      std::min<std::size_t>(rows.rows_at_once, places / rows.rows_per_block * rows.rows_per_block));
  rows.round_rows =
      narrow(std::max<std::size_t>(planner.section_fill() / whole_place / rows.rows_at_once, 1) *
             rows.rows_at_once);
  for (int which = 1; which < slot::total; ++which) {
    rows.staged_offsets[which] =
        rows.staged_offsets[which - 1] + narrow(staged_bytes[which - 1] * rows.round_rows);
  }
  call.row_plan = rows;
  call.plan.algorithm = Algorithm::two_shot;
  call.plan.grid = grid_of(rows);
}

Estimate AllReduceRmsNorm::TwoShotOfResidual::estimate(const NormCall& call, int ranks) {
  // A worker pulls the row's scales with each of its runs.
  const std::size_t result =
      call.epilogue.pitches[slot::input] + runs_in_row(call) * sizeof(RowScales);
  Estimate estimate = Estimate::in_two_shots({most_sent(call, ranks, result), trips_to_move_twice});
  estimate.repeats_arithmetic = true;
  return estimate;
}

void AllReduceRmsNorm::TwoShotOfResidual::plan(NormCall& call, const Planner& planner) {
  const std::size_t pitch = call.epilogue.pitches[slot::input];
  const std::size_t owned = std::max<std::size_t>(call.shards.largest(), 1);
  const std::size_t strips = call.row_plan.strips.value;
  const auto in_cuts = [](std::size_t bytes) { return round_up(bytes, cut_bytes); };
  const std::size_t least_place = in_cuts(pitch) + cut_bytes;
  const std::size_t budget =
      std::min<std::size_t>(planner.max_blocks, planner.section_bytes() / least_place);
  const std::size_t block_rows = divide_up(owned, budget);
  const std::size_t grid = divide_up(owned, block_rows);
  // The rows and their scales each end within a cut.
  const std::size_t room = std::max(planner.section_fill() / grid, 2 * cut_bytes) - 2 * cut_bytes;
  const std::size_t round_rows =
      std::clamp<std::size_t>(room / (pitch + sizeof(RowScales)), 1, block_rows);
  call.pull_plan = {
      .runs = SmallDivisor::of(runs_in_row(call)),
      .ranks = SmallDivisor::of(planner.world_size),
      .block_rows = narrow(block_rows),
      .round_rows = narrow(round_rows),
      .rows_at_once = narrow(max_strips / strips),
      .scales_offset = narrow(in_cuts(round_rows * pitch)),
      .block_bytes = narrow(in_cuts(round_rows * pitch) + in_cuts(round_rows * sizeof(RowScales)))};
  call.plan.algorithm = Algorithm::two_shot;
  call.plan.grid = static_cast<int>(grid);
  // No output is staged, wherever it is.
  std::fill(call.header + field::signature + slot::output, std::end(call.header), 0);
}

}  // namespace ub::detail::collective
