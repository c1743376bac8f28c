#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include <userbuffers/options.hpp>

#include "base/limits.hpp"

namespace ub::detail {

/// What a rank has agreed with its peers. A process that replaces the rank needs it to capture, by
/// itself, graphs that fit those of the survivors.
struct Blueprint {
  using ByRank = std::array<std::uint8_t, max_world_ranks>;

  struct Manager {
    std::uint64_t group_id;
    std::int32_t rank;
    std::int32_t world_size;
    Backend backend;
    Mapping mapping;
    std::int32_t ordinal;
    std::int32_t sharers;
    ByRank nodes;
  };

  struct Communicator {
    std::uint64_t id;
    std::int32_t max_blocks;
    std::int32_t tuning_section;  ///< Its place in the table, or -1.
    std::int32_t is_sub_group;
    std::int32_t size;
    ByRank members;

    [[nodiscard]] std::vector<int> world_ranks() const {
      return {members.begin(), members.begin() + size};
    }
  };

  Manager manager{};
  std::vector<Communicator> communicators{};  ///< In the order in which they were made.

  [[nodiscard]] std::vector<std::byte> encode() const;
  /// Throws for bytes that are damaged, or of another version of the library.
  static Blueprint decode(std::span<const std::byte> bytes);
};

}  // namespace ub::detail
