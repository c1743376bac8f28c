#include "collectives/plan.hpp"

#include <algorithm>
#include <bit>

#include "collectives/launcher.hpp"

namespace ub::detail {
namespace {

/// For separate GPUs. Packets put 2(N-1) times the message on a rank's link, and two-shot 2(N-1)/N
/// times. Two-shot has three more one-way trips, in which NVLink carries about 1 MiB.
std::size_t break_even_bytes(std::size_t ranks) {
  return (std::size_t{512} << 10) * ranks / ((ranks - 1) * (ranks - 1));
}

constexpr std::size_t packet_block = cuda_packet_threads * sizeof(Word);
constexpr std::size_t two_shot_block = cuda_wide_threads * sizeof(Cell);

/// A thread takes its packets one after another, so a small budget must leave them sooner.
constexpr std::size_t most_cells_per_thread = 4;

/// A worker has this many strips' loads in flight, at the most.
constexpr std::size_t strips_at_once = 4;

/// `sent` is all that one rank would send to each peer, and `message` the part that decides.
Algorithm choose(const Planner& planner, std::size_t message, std::size_t sent) {
  const bool packets_pay =
      message <= std::min(planner.tuning.packet_limit,
                          planner.max_blocks * packet_block * most_cells_per_thread);
  const bool wants_packets = planner.preference == Algorithm::packet ||
                             (planner.preference == Algorithm::automatic && packets_pay);
  return wants_packets && sent <= planner.tuning.packet_capacity ? Algorithm::packet
                                                                 : Algorithm::two_shot;
}

/// Deals `rows` out to at most `budget` blocks. A strip causes `strip_traffic` bytes of traffic.
RowPlan deal_rows(const Tuning& tuning, std::size_t rows, std::size_t strips, std::size_t budget,
                  std::size_t strip_traffic) {
  const std::size_t workers =
      tuning.backend == Backend::cuda ? cuda_wide_threads / 32 : tuning.host_threads;
  rows = std::max<std::size_t>(rows, 1);

  // Few rows: one multiprocessor would be slow to move a whole one.
  std::size_t strips_per_block =
      divide_up(strips, std::clamp<std::size_t>(budget / rows, 1, divide_up(strips, workers)));
  if ((strips - strips_per_block) * strip_traffic < tuning.row_sharing_gain ||
      rows * strips > tuning.packet_capacity / sizeof(Word)) {
    strips_per_block = strips;
  }
  const std::size_t blocks_per_row = divide_up(strips, strips_per_block);

  // Narrow rows: a block takes several, if its workers would idle or there are rows to spare.
  std::size_t rows_per_block = 1;
  for (std::size_t more = 2; more <= workers; ++more) {
    const bool pays = strips * more <= workers ||
                      (strips * more <= workers * strips_at_once && rows > budget * more / 2);
    if (workers % more == 0 && pays) rows_per_block = more;
  }
  const std::size_t teams = std::min(divide_up(rows, rows_per_block), budget / blocks_per_row);
  const auto narrow = [](std::size_t value) { return static_cast<std::uint32_t>(value); };
  return {narrow(strips),
          narrow(blocks_per_row),
          narrow(strips_per_block),
          narrow(rows_per_block),
          narrow(teams * rows_per_block),
          0,
          {}};
}

}  // namespace

Tuning default_tuning(Backend backend, int world_size) {
  const std::size_t break_even = world_size == 1 ? sizeof(Word) : break_even_bytes(world_size);
  Tuning tuning{.backend = backend};
  tuning.packet_capacity = std::bit_ceil(break_even);
  if (backend == Backend::cuda) {
    tuning.packet_limit = break_even;
    tuning.staging_bytes = std::size_t{16} << 20;
    tuning.row_sharing_gain = std::size_t{32} << 10;
  } else {
    tuning.packet_limit = 32;                       // A CPU handles them word by word.
    tuning.staging_bytes = std::size_t{256} << 10;  // A round stays in its cache.
  }
  return tuning;
}

std::size_t Planner::staging_capacity() const {
  // Two sections of fp32, one of FP8, and scales.
  constexpr std::size_t widest_row = max_hidden * (2 * sizeof(float) + 1) + 4096;
  static_assert(widest_row >= max_grid * cut_bytes);
  return std::max(tuning.staging_bytes, world_size * widest_row);
}

Plan Planner::plan_bytes(Operation operation, std::size_t bytes) const {
  const Algorithm algorithm =
      operation == Operation::barrier ? Algorithm::packet : choose(*this, bytes, bytes);
  std::size_t slices = 1;  // Among which the ranks divide a block's bytes.
  if (operation == Operation::all_reduce) slices = world_size;
  if (operation == Operation::broadcast) slices = std::max(world_size - 1, 1);
  const bool has_parts = operation != Operation::all_reduce && operation != Operation::broadcast;
  const std::size_t slots = has_parts ? world_size : 1;

  // As many blocks as can give each thread something: a cell, or 16 bytes of its rank's slice.
  const std::size_t full_block =
      algorithm == Algorithm::packet ? packet_block : two_shot_block * slices;
  const std::size_t grid = std::clamp<std::size_t>(divide_up(bytes, full_block), 1, max_blocks);
  const std::size_t round_cuts = tuning.staging_bytes / (grid * slots * cut_bytes);
  return {algorithm,
          static_cast<int>(grid),
          divide_up(bytes, grid * cut_bytes) * cut_bytes,
          std::max<std::size_t>(round_cuts, 1) * cut_bytes,
          {}};
}

Plan Planner::plan_rows(const Call& call) const {
  const Epilogue& epilogue = call.epilogue;
  const std::size_t pitch = epilogue.pitches[side::input];
  const std::size_t strips = divide_up<std::size_t>(pitch, strip_bytes);
  const std::size_t sent_rows = epilogue.rows + (epilogue.is_sharded ? call.shares.largest() : 0);
  const Algorithm algorithm = choose(*this, epilogue.rows * pitch,
                                     sent_rows * round_up<std::size_t>(pitch, packet_vector_bytes));
  const auto plan_of = [algorithm](const RowPlan& rows) {
    const std::uint32_t grid = rows.slots / rows.rows_per_block * rows.blocks_per_row;
    return Plan{algorithm, static_cast<int>(grid), 0, 0, rows};
  };
  if (algorithm == Algorithm::packet) {  // Cells of twice the payload go out and come in.
    return plan_of(deal_rows(tuning, epilogue.rows, strips, max_blocks,
                             std::size_t{4} * strip_bytes * (world_size - 1)));
  }

  // A staged row turns into its first output in place. `pitches` has the other sections.
  const int in_place = call.extents[side::residual_out] != 0 ? side::residual_out : side::output;
  std::size_t pitches[side::total]{};
  std::size_t record = 0;
  for (int which = 0; which < side::total; ++which) {
    if (which == in_place || (which != side::input && call.extents[which] == 0)) continue;
    pitches[which] = round_up<std::size_t>(epilogue.pitches[which], sizeof(Cell));
    record += pitches[which] * world_size;
  }

  // Every slot needs a place in the staging area, so that a row has its block whoever stages.
  const std::size_t places = staging_capacity() / record;
  const std::size_t budget =
      call.shares.largest() <= places ? max_blocks : std::min<std::size_t>(max_blocks, places);
  RowPlan rows = deal_rows(tuning, call.shares.largest(), strips, budget,
                           std::size_t{2} * strip_bytes * world_size);
  if (rows.slots > places) rows.slots = places / rows.rows_per_block * rows.rows_per_block;
  rows.round_rows =
      std::max<std::size_t>(tuning.staging_bytes / record / rows.slots, 1) * rows.slots;
  for (std::size_t which = 1; which < side::total; ++which) {
    rows.sections[which] =
        rows.sections[which - 1] + pitches[which - 1] * world_size * rows.round_rows;
  }
  rows.sections[in_place] = rows.sections[side::input];
  return plan_of(rows);
}

}  // namespace ub::detail
