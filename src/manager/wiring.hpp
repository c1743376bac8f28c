#pragma once

#include <memory>
#include <string>

#include "base/log.hpp"
#include "base/settings.hpp"
#include "device/placement.hpp"
#include "transport/fabric.hpp"
#include "transport/nccl/nccl.hpp"

namespace ub::detail {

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

  /// Memory of every rank of this node, mapped and proven. Collective. The first call settles the
  /// mapping and the nodes, by trying them, and then opens the network.
  SharedMemory map(std::size_t bytes);
  /// The same among the members of a sub-group, once the mapping is settled. Only they take part.
  SharedMemory map_among(Group& group, const Nodes& nodes, std::size_t bytes);

  [[nodiscard]] const Nodes& nodes() const { return nodes_; }
  [[nodiscard]] PeerLinks& links() const { return *links_; }
  /// Where there are several nodes.
  [[nodiscard]] Fabric& fabric() const { return *fabric_; }
  /// A line for the mapping, and one for the network.
  [[nodiscard]] std::string describe() const;

 private:
  [[nodiscard]] MappingSite site() const { return {group_, nodes_, *driver_.memory, device_}; }
  void link_node();
  SharedMemory map_as_chosen(std::size_t bytes) { return map_by(nccl_.get(), site(), bytes); }
  /// By `ipc` where `nccl` is null.
  SharedMemory map_by(NcclMapping* nccl, const MappingSite& site, std::size_t bytes);
  SharedMemory choose_and_map(std::size_t bytes);
  /// Whether the nodes have changed.
  bool split_nodes();

  Group& group_;
  Nodes nodes_;
  std::string device_;
  Driver driver_;
  Preferences preferences_;
  Log log_;

  bool has_chosen_ = false;
  std::string mapping_reason_;
  std::string split_reason_;
  std::unique_ptr<NcclMapping> nccl_;
  std::unique_ptr<PeerLinks> links_;
  std::shared_ptr<Fabric> fabric_;
};

}  // namespace ub::detail
