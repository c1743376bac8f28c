#pragma once

#include <memory>

#include "collectives/kernel/crossing/crossing.hpp"
#include "collectives/plan.hpp"
#include "memory/manager_core.hpp"

namespace ub::detail {

/// A communicator's way to the other nodes.
class Gateway {
 public:
  /// Collective.
  Gateway(ManagerCore& manager, const Planner& planner);

  [[nodiscard]] const Routes& routes() const { return routes_; }
  /// Null where the progress thread does it.
  [[nodiscard]] Port* port_to_serve() const {
    return server_ == Server::caller ? port_.get() : nullptr;
  }
  void drain() const { port_->drain(); }
  [[nodiscard]] std::size_t overhead() const { return trays_->size() + routes_.rings.size(); }

 private:
  Server server_;
  std::shared_ptr<Port> port_;
  MemoryPointer trays_;
  Routes routes_{};
};

}  // namespace ub::detail
