#pragma once

#include <memory>
#include <string>

#include "base/log.hpp"
#include "base/settings.hpp"
#include "bootstrap/roster.hpp"
#include "device/placement.hpp"
#include "transport/fabric.hpp"
#include "transport/nccl/nccl.hpp"

namespace ub::detail {

/// Of the memory that a rank has mapped.
enum class Whose { peers, all };

/// How a rank reaches each of the others: by a mapping within its node, and by the network beyond.
/// All ranks make the same choices.
class Wiring {
 public:
  struct Preferences {
    Mapping mapping{};
    Network network{};
    bool has_nccl_bootstrap = false;
    const NcclApi* nccl = nullptr;  ///< What stands in for the library, if anything.
  };

  /// Collective. The group outlives it.
  Wiring(Group& group, const Placement& placement, Driver driver, const Preferences& preferences,
         Log log);
  /// For a newcomer, whose group has settled the mapping and the nodes. It starts unlinked.
  Wiring(Group& group, const Placement& placement, Driver driver, bool is_pinned, Log log);

  /// A segment of every rank of this node, mapped and proven. Under `pinned` it has only this
  /// rank's. Collective. The first call settles the mapping and the nodes, by trying them, and then
  /// opens the network.
  SharedMemory map_segment(std::size_t bytes);
  /// Memory in which the kernels of a `group` meet, once the mapping is settled. Only its ranks
  /// take part.
  SharedMemory map_scratch(Group& group, const Nodes& nodes, std::size_t bytes);

  // manager/rewiring.cpp has the following, which keep the addresses of what was mapped.

  /// Throws unless the mapping can do so.
  void check_can_rewire() const;
  /// Closes the sockets and the network. Until `link_again`, `map_segment` gives only this rank's
  /// memory, and `map_scratch` only stubs.
  void unlink();
  /// Collective. It tests the mapping again, since a newcomer may have another GPU.
  void link_again();
  [[nodiscard]] bool is_linked() const { return is_linked_; }
  [[nodiscard]] bool shares_process_with(int rank) const { return process_mates_.has(rank); }

  /// These let go of the memory, but for scratch under `pinned`, which a GPU must be able to reach.
  void vacate_segment(const SharedMemory& memory, Whose whose) const;
  void vacate_scratch(const Roster& roster, const SharedMemory& memory, Whose whose) const;
  /// Gives this rank's own a new backing.
  void commit_scratch(Memory& own) const;
  /// Collective, once every rank has committed its own.
  void remap_segment(SharedMemory& memory);
  void remap_scratch(Group& group, const Nodes& nodes, SharedMemory& memory);

  /// Whether the mapping is `pinned`, so that no rank reaches another's heap.
  [[nodiscard]] bool is_pinned() const { return is_pinned_; }
  [[nodiscard]] const Nodes& nodes() const { return nodes_; }
  [[nodiscard]] PeerLinks& links() const { return *links_; }
  /// Where there are several nodes.
  [[nodiscard]] Fabric& fabric() const { return *fabric_; }
  /// A line for the mapping, and one for the network.
  [[nodiscard]] std::string describe() const;

 private:
  [[nodiscard]] MappingSite site() const { return {group_, nodes_, *driver_.memory, device_}; }
  void link_node();
  void open_network();
  /// Gives what it has tested.
  SharedMemory run_tests(std::size_t bytes);
  void vacate(const Roster& roster, const SharedMemory& memory, Whose whose, Vacancy vacancy) const;
  [[nodiscard]] SharedMemory reserve_scratch(const Nodes& nodes, std::size_t bytes) const;
  /// By the chosen mapping, with `nccl` for the ranks of `site`.
  SharedMemory map_by(NcclMapping* nccl, const MappingSite& site, std::size_t bytes);
  SharedMemory map_as_chosen(std::size_t bytes);
  /// The same for the first segment, with the self-test.
  SharedMemory map_and_test(std::size_t bytes);
  SharedMemory choose_and_map(std::size_t bytes);
  /// After `ipc` has failed with `error`.
  SharedMemory fall_back(const Error& error, std::size_t bytes);
  /// Whether the nodes have changed.
  bool split_nodes();

  Group& group_;
  Nodes nodes_;
  std::string device_;
  Driver driver_;
  Preferences preferences_;
  Log log_;

  bool shares_stream_;  ///< With a peer, whose kernel could then never run beside this rank's.
  bool does_any_share_stream_ = false;
  RankSet process_mates_;  ///< The other ranks of this process, which use the same addresses.
  bool is_linked_ = false;
  bool has_chosen_ = false;
  bool is_pinned_;
  bool has_passed_self_test_ = false;
  std::string mapping_reason_;
  std::string split_reason_;
  std::unique_ptr<NcclMapping> nccl_;
  std::unique_ptr<PeerLinks> links_;
  std::shared_ptr<Fabric> fabric_;
};

}  // namespace ub::detail
