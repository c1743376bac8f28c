#pragma once

#include <ostream>
#include <string_view>

#include <userbuffers/options.hpp>

namespace ub::test {

/// The ranks of a test, and what joins them.
struct World {
  Backend backend;
  int size;
  /// A letter for each rank's node, as in "aabb". Empty for one node.
  std::string_view nodes{};
  std::string_view transport{};  ///< UCX's, between the nodes.
  Mapping mapping = Mapping::automatic;
  /// If not 0, each rank runs in a green context of so many multiprocessors.
  unsigned green_multiprocessors = 0;

  [[nodiscard]] bool spans_nodes() const { return !nodes.empty(); }
  /// Whether every rank has a pointer to every heap.
  [[nodiscard]] bool maps_all_heaps() const { return !spans_nodes() && mapping != Mapping::pinned; }

  friend std::ostream& operator<<(std::ostream& out, const World& world) {
    out << (world.backend == Backend::cuda ? "cuda_" : "host_");
    if (world.mapping == Mapping::nccl) out << "nccl_";
    if (world.mapping == Mapping::pinned) out << "pinned_";
    if (world.green_multiprocessors != 0) out << "green_";
    if (!world.spans_nodes()) return out << world.size;
    if (world.size > 16) return out << world.size << "_ranks_" << world.transport;
    return out << world.nodes << '_' << world.transport;
  }
};

}  // namespace ub::test
