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

/// A thread takes its packets one after another, so a small budget must leave them sooner.
constexpr std::size_t most_cells_per_thread = 4;

}  // namespace

Tuning default_tuning(Backend backend, int world_size) {
  const std::size_t break_even = world_size == 1 ? sizeof(Word) : break_even_bytes(world_size);
  Tuning tuning;
  tuning.packet_capacity = std::bit_ceil(break_even);
  if (backend == Backend::cuda) {
    tuning.packet_limit = break_even;
    tuning.staging_bytes = std::size_t{16} << 20;
  } else {
    tuning.packet_limit = 32;                       // A CPU handles them word by word.
    tuning.staging_bytes = std::size_t{256} << 10;  // A round stays in its cache.
  }
  return tuning;
}

Plan plan_all_reduce(const Tuning& tuning, int world_size, Algorithm preference, int max_blocks,
                     std::size_t bytes) {
  constexpr std::size_t packet_block = cuda_block_threads(Algorithm::packet) * sizeof(Word);
  constexpr std::size_t two_shot_block = cuda_block_threads(Algorithm::two_shot) * sizeof(Cell);
  const std::size_t budget = max_blocks;
  const bool packets_pay =
      bytes <= std::min(tuning.packet_limit, budget * packet_block * most_cells_per_thread);
  const bool by_packets =
      bytes <= tuning.packet_capacity &&
      (preference == Algorithm::packet || (preference == Algorithm::automatic && packets_pay));

  // As many blocks as can give each thread something: a cell, or 16 bytes of its rank's slice.
  const std::size_t full_block = by_packets ? packet_block : two_shot_block * world_size;
  const std::size_t grid = std::clamp<std::size_t>(divide_up(bytes, full_block), 1, budget);
  return {by_packets ? Algorithm::packet : Algorithm::two_shot, static_cast<int>(grid),
          divide_up(bytes, grid * cut_bytes) * cut_bytes,
          tuning.staging_bytes / (grid * cut_bytes) * cut_bytes};
}

}  // namespace ub::detail
