#pragma once

#include <memory>
#include <mutex>

#include "collectives/planner.hpp"
#include "communicator/fifo_layout.hpp"
#include "manager/manager_core.hpp"
#include "protocol/internode/internode.hpp"

namespace ub::detail {

/// A communicator's way to the other nodes.
class InternodeLinks {
 public:
  /// Local. The arguments outlive it.
  InternodeLinks(ManagerCore& manager, const Nodes& nodes, const Planner& planner,
                 const FifoLayout& fifos);

  /// Opens a port. Collective.
  void connect(Group& group);
  /// Stops the port, and gives back the device memory. The rings stay, in host memory.
  void vacate();
  void commit();

  [[nodiscard]] const Routes& routes() const { return routes_; }
  [[nodiscard]] const Rings& fifo_rings() const { return port_memory_.of(Purpose::fifos); }
  /// Null while there is none.
  [[nodiscard]] std::shared_ptr<Port> port() const;
  /// Null where the progress thread does it. Only within a call.
  [[nodiscard]] Port* port_to_serve() const {
    return server_ == Server::caller ? port_.get() : nullptr;
  }
  void drain() const;
  [[nodiscard]] std::size_t overhead(bool with_scratch) const {
    return port_memory_.memory->size() + lists_->size() +
           (with_scratch ? partial_sums_->size() : 0);
  }

 private:
  ManagerCore& manager_;
  const Nodes& nodes_;
  Server server_;
  PortMemory port_memory_;
  mutable std::mutex mutex_;
  std::shared_ptr<Port> port_;
  MemoryPointer partial_sums_;
  MemoryPointer lists_;
  Routes routes_{};
};

}  // namespace ub::detail
