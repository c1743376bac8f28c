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
/// A multiprocessor moves about 50 bytes a cycle, so small messages are spread thinly.
constexpr std::size_t least_packet_block = 1024;
constexpr std::size_t two_shot_block = cuda_wide_threads * sizeof(Cell);

/// A thread takes its packets one after another, so a small budget must leave them sooner.
constexpr std::size_t most_cells_per_thread = 4;

/// The fused call's packets put about 2(N-1)/N times its input more on a link than two-shot does,
/// and save two one-way trips.
constexpr std::size_t norm_break_even_bytes = std::size_t{512} << 10;

}  // namespace

Tuning default_tuning(Backend backend, int world_size) {
  const std::size_t break_even = world_size == 1 ? sizeof(Word) : break_even_bytes(world_size);
  Tuning tuning{.backend = backend};
  tuning.packet_capacity = std::bit_ceil(break_even);
  if (backend == Backend::cuda) {
    tuning.packet_limit = break_even;
    if (world_size > 1) {
      tuning.norm_packet_limit = norm_break_even_bytes;
      tuning.packet_capacity =
          std::bit_ceil(std::max(break_even, 2 * tuning.norm_packet_limit / world_size + 1));
    }
    tuning.staging_bytes = std::size_t{16} << 20;
    tuning.row_sharing_gain = std::size_t{32} << 10;
  } else {
    tuning.packet_limit = 32;                       // A CPU handles them word by word.
    tuning.staging_bytes = std::size_t{256} << 10;  // A round stays in its cache.
  }
  return tuning;
}

std::size_t Planner::staging_capacity() const {
  static_assert(widest_row_bytes >= max_grid * cut_bytes);
  return std::max(tuning.staging_bytes, world_size * widest_row_bytes);
}

std::size_t Planner::workers_per_block() const {
  return tuning.backend == Backend::cuda ? cuda_wide_threads / 32 : tuning.host_threads;
}

bool Planner::lets_next_start_early(Algorithm algorithm, std::size_t bytes) const {
  // An early start saves a microsecond, but a grid that starts beside another is spread unevenly.
  constexpr std::size_t largest_message = std::size_t{4} << 20;
  return tuning.backend == Backend::cuda &&
         (algorithm == Algorithm::packet || bytes <= largest_message);
}

bool Planner::takes_packets(bool pays, std::size_t bytes) const {
  return bytes <= tuning.packet_capacity &&
         (preference == Algorithm::packet || (preference == Algorithm::automatic && pays));
}

Plan Planner::plan_bytes(Operation operation, std::size_t bytes) const {
  const bool packets_pay =
      bytes <= std::min(tuning.packet_limit, max_blocks * packet_block * most_cells_per_thread);
  const Algorithm algorithm = operation == Operation::barrier || takes_packets(packets_pay, bytes)
                                  ? Algorithm::packet
                                  : Algorithm::two_shot;
  std::size_t slices = 1;  // Among which the ranks divide a block's bytes.
  if (operation == Operation::all_reduce) slices = world_size;
  if (operation == Operation::broadcast) slices = std::max(world_size - 1, 1);
  const bool has_parts = operation != Operation::all_reduce && operation != Operation::broadcast;
  const std::size_t slots = has_parts ? world_size : 1;

  // As many blocks as are worth their start. In two-shot, each thread then has 16 bytes of a slice.
  const std::size_t full_block =
      algorithm == Algorithm::packet ? least_packet_block : two_shot_block * slices;
  const std::size_t grid = std::clamp<std::size_t>(divide_up(bytes, full_block), 1, max_blocks);
  const std::size_t round_cuts = tuning.staging_bytes / (grid * slots * cut_bytes);
  return {algorithm,
          static_cast<int>(grid),
          lets_next_start_early(algorithm, bytes * slots),
          divide_up(bytes, grid * cut_bytes) * cut_bytes,
          std::max<std::size_t>(round_cuts, 1) * cut_bytes,
          {}};
}

}  // namespace ub::detail
