#pragma once

#include <cstddef>
#include <cstdint>

#include "collectives/kernel/layout.hpp"

namespace ub::detail {

/// A communicator's fixed sizes, alike on all ranks. Tests shrink them to reach rare paths.
struct Tuning {
  std::size_t packet_capacity = 0;  ///< The largest message as packets. A power of two, from 8.
  std::size_t packet_limit = 0;     ///< The largest for which `automatic` takes packets.
  std::size_t staging_bytes = 0;    ///< At least `cut_bytes` for each block.
  int host_blocks = 1;
  int host_threads = 1;  ///< In each block.
  int stamp_bits = 32;   ///< 2^stamp_bits is at least 4 times a sender's cells.
  std::uint64_t first_call = 1;
  std::uint64_t first_barrier = 0;
};

Tuning default_tuning(Backend backend, int world_size);

/// The choice of algorithm and grid. Every argument is alike on all ranks.
Plan plan_all_reduce(const Tuning& tuning, int world_size, Algorithm preference, int max_blocks,
                     std::size_t bytes);

}  // namespace ub::detail
