#pragma once

#include <cstddef>
#include <vector>

#include "bootstrap/group.hpp"
#include "device/driver.hpp"
#include "mapping/peer_links.hpp"

namespace ub::detail {

/// One piece of memory from each rank, as mapped here. By rank.
using SharedMemory = std::vector<MemoryPointer>;

/// The `ipc` mapping: every rank commits at least its `bytes`, and maps all the others'.
/// Collective. Ranks of one process use the same addresses.
SharedMemory map_by_ipc(Group& group, MemoryDriver& driver, PeerLinks& links, std::size_t bytes);

/// Proves with real stores and loads that every rank reaches every other's memory. Collective.
/// It overwrites the first `probe_bytes`.
void prove_mapping(Group& group, MemoryDriver& driver, const SharedMemory& memory);

inline constexpr std::size_t probe_bytes = 128;

}  // namespace ub::detail
