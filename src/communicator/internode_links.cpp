#include "communicator/internode_links.hpp"

namespace ub::detail {
namespace {

Routes routes_of(const Nodes& nodes) {
  const int me = nodes.rank();
  const int home = nodes.node_of(me);
  Routes routes{};
  routes.ranks = nodes.world_size();
  routes.nodes = nodes.count();
  routes.delegate_links[home] = -1;
  for (int link = 0; const int peer : nodes.counterparts(me)) {
    const int node = nodes.node_of(peer);
    routes.links[link] = {static_cast<std::uint8_t>(nodes.local_index_of(peer)),
                          nodes.delegate(me, node) == peer, nodes.delegate(peer, home) == me,
                          nodes.members(node).size() == 1};
    if (routes.links[link].is_delegate) routes.delegate_links[node] = link;
    ++link;
  }
  for (int local_index = 0; local_index < nodes.world_size(); ++local_index) {
    routes.delegates[local_index] = static_cast<std::uint8_t>(
        nodes.local_index_of(nodes.delegate(nodes.rank_at(local_index), home)));
  }
  return routes;
}

Server server_for(const Sizing& sizing) {
  const bool is_one_thread = sizing.host_blocks == 1 && sizing.host_threads == 1;
  return sizing.backend == Backend::host && is_one_thread ? Server::caller
                                                          : Server::progress_thread;
}

}  // namespace

InternodeLinks::InternodeLinks(ManagerCore& manager, Group& group, const Nodes& nodes,
                               const Planner& planner, const FifoLayout& fifos)
    : server_(server_for(planner.sizing)), routes_(routes_of(nodes)) {
  MemoryDriver& memory = *manager.driver().memory;
  group.agree("making room for partial sums", [&] {
    partial_sums_ = memory.create_private(planner.max_blocks * sizeof(PartialSums));
    memory.fill(partial_sums_->data(), 0, planner.max_blocks * sizeof(PartialSums));
  });
  port_ = manager.fabric().open_port(
      group, nodes, memory, {planner.max_blocks, fifos.port_channels(), fifos.far_slot_bytes()},
      server_);
  routes_.rings = port_->rings(Purpose::pipeline);
  routes_.partial_sums = reinterpret_cast<PartialSums*>(partial_sums_->data());
}

}  // namespace ub::detail
