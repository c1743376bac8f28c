#include "collectives/host_threads.hpp"
#include "collectives/kernel/crossing/across_nodes.hpp"

namespace ub::detail {
namespace {

/// It moves the network's data while it waits, which saves a switch of threads for each message.
class ServingBlock : public HostBlock {
 public:
  ServingBlock(const HostBlock& block, Port* port) : HostBlock(block), port_(port) {}

  void serve() const {
    if (port_ != nullptr) port_->serve();
  }

 private:
  Port* port_;
};

}  // namespace

void run_crossing_thread(const HostBlock& block, const Call& call, const Crossing& crossing,
                         Port* port) {
  ServingBlock serving(block, port);
  with_format(call.type, [&]<class Format>(Format /*format*/) {
    compute([&] { run_across_nodes<Format>(serving, call, crossing); });
  });
}

}  // namespace ub::detail
