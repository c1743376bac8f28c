#pragma once

#include <memory>

#include "collectives/planner.hpp"
#include "communicator/fifo_layout.hpp"
#include "manager/manager_core.hpp"
#include "protocol/internode/internode.hpp"

namespace ub::detail {

/// A communicator's way to the other nodes.
class InternodeLinks {
 public:
  /// Collective over `group`, whose ranks are on `nodes`.
  InternodeLinks(ManagerCore& manager, Group& group, const Nodes& nodes, const Planner& planner,
                 const FifoLayout& fifos);

  [[nodiscard]] const Routes& routes() const { return routes_; }
  [[nodiscard]] const std::shared_ptr<Port>& port() const { return port_; }
  /// Null where the progress thread does it.
  [[nodiscard]] Port* port_to_serve() const {
    return server_ == Server::caller ? port_.get() : nullptr;
  }
  void drain() const { port_->drain(); }
  [[nodiscard]] std::size_t overhead() const { return partial_sums_->size() + port_->size(); }

 private:
  Server server_;
  std::shared_ptr<Port> port_;
  MemoryPointer partial_sums_;
  Routes routes_{};
};

}  // namespace ub::detail
