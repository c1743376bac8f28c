#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "bootstrap/group.hpp"
#include "bootstrap/nodes.hpp"
#include "device/driver.hpp"
#include "transport/control/peer_links.hpp"

namespace ub::detail {

/// One piece of memory from each rank of this node, as mapped here. By local index.
using SharedMemory = std::vector<MemoryPointer>;

/// Who maps what. The ranks of all nodes go through the group's steps together.
struct MappingSite {
  Group& group;
  const Nodes& nodes;
  MemoryDriver& driver;
  std::string_view device;  ///< As errors name it, such as "GPU 0 (GPU-4f1c...)" or "the host".
};

/// Whether another way of reaching the peers could succeed where this error came.
inline bool may_lack_a_path(const Error& error) {
  return error.code() == ErrorCode::unsupported || error.code() == ErrorCode::system;
}

/// What becomes of a peer's memory that this rank has no path to.
enum class Unmappable { fails, is_null };

/// The `ipc` mapping: every rank commits at least its `bytes`, and maps that of its node's others.
/// Collective. Ranks of one process use the same addresses.
SharedMemory map_by_ipc(const MappingSite& site, PeerLinks& links, std::size_t bytes,
                        Unmappable unmappable = Unmappable::fails);

/// Puts what the peers have now behind the addresses at which they were mapped. This rank's own
/// `memory` is committed already, and a peer's that is null gets new addresses. Collective.
void remap_by_ipc(const MappingSite& site, PeerLinks& links, SharedMemory& memory,
                  const std::function<void(Memory&, const FileDescriptor&)>& import_into);

/// `map_by_ipc` in host memory, which every rank pins for its GPU. A rank's own is on `numa_node`,
/// if that can be.
SharedMemory map_pinned(const MappingSite& site, PeerLinks& links, std::size_t bytes,
                        int numa_node);

/// For memory of `map_pinned`: gives this rank's own a new backing, and then maps the peers'.
void commit_pinned(const Driver& driver, Memory& own);
void remap_pinned(const MappingSite& site, PeerLinks& links, SharedMemory& memory,
                  const Driver& driver);

/// Proves with real stores and loads that every rank reaches the memory of its node's others.
/// Collective. It overwrites the first `probe_bytes`.
void prove_mapping(const MappingSite& site, const SharedMemory& memory);

/// Throws, alike on all ranks, unless running kernels can pass each other data through the memory.
/// False where the ranks' kernels never ran at the same time, so that nothing is known. Collective.
/// It overwrites the first `probe_bytes`.
bool run_self_test(const MappingSite& site, const SharedMemory& memory);

/// The test of `prove_mapping`, of memory that may have gaps. It splits the nodes, so that all
/// pairs within each have passed. Collective.
Nodes split_by_reach(const MappingSite& site, const SharedMemory& memory);

/// Throws unless what was mapped of a rank has `bytes`.
void check_size(const Memory& memory, int rank, std::size_t bytes);

inline constexpr std::size_t probe_bytes = 8192;

}  // namespace ub::detail
