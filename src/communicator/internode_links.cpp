#include "communicator/internode_links.hpp"

#include "collectives/long_lists.hpp"

namespace ub::detail {
namespace {

/// The lists of a Routes in a large world.
constexpr std::size_t most_list_bytes =
    max_world_ranks * (sizeof(Link) + sizeof(int) + sizeof(std::uint8_t));

/// All but its memory.
Routes routes_of(const Nodes& nodes, LongLists& lists) {
  const int me = nodes.rank();
  const int home = nodes.node_of(me);
  std::vector<Link> links;
  std::vector<int> delegate_links(nodes.count(), -1);
  for (const int peer : nodes.counterparts(me)) {
    const int node = nodes.node_of(peer);
    if (nodes.delegate(me, node) == peer) delegate_links[node] = static_cast<int>(links.size());
    links.push_back({static_cast<std::uint8_t>(nodes.local_index_of(peer)),
                     static_cast<std::uint8_t>(peer), nodes.delegate(me, node) == peer,
                     nodes.delegate(peer, home) == me, nodes.members(node).size() == 1});
  }
  std::vector<std::uint8_t> delegates(nodes.world_size());
  for (int local_index = 0; local_index < nodes.world_size(); ++local_index) {
    delegates[local_index] = static_cast<std::uint8_t>(
        nodes.local_index_of(nodes.delegate(nodes.rank_at(local_index), home)));
  }
  Routes routes{};
  routes.ranks = nodes.world_size();
  routes.nodes = nodes.count();
  routes.area_bytes = largest_unit_among(nodes.world_size());
  lists.fill(routes.links, links);
  lists.fill(routes.delegate_links, delegate_links);
  lists.fill(routes.delegates, delegates);
  return routes;
}

Server server_for(const Sizing& sizing) {
  const bool is_one_thread = sizing.host_blocks == 1 && sizing.host_threads == 1;
  return sizing.backend == Backend::host && is_one_thread ? Server::caller
                                                          : Server::progress_thread;
}

}  // namespace

InternodeLinks::InternodeLinks(ManagerCore& manager, const Nodes& nodes, const Planner& planner,
                               const FifoLayout& fifos)
    : manager_(manager),
      nodes_(nodes),
      server_(server_for(planner.sizing)),
      port_memory_(nodes, *manager.driver().memory,
                   {planner.max_blocks, fifos.port_channels(), fifos.far_slot_bytes()}) {
  const Driver& driver = manager.driver();
  const std::size_t bytes = planner.max_blocks * sizeof(PartialSums);
  partial_sums_ =
      manager.is_alone() ? driver.backing->reserve(bytes) : driver.memory->create_shared(bytes);
  lists_ = driver.memory->create_table(most_list_bytes);
  LongLists lists(lists_->data());
  routes_ = routes_of(nodes, lists);
  if (!lists.bytes().empty()) driver.memory->write(lists.place(), lists.bytes());
  routes_.rings = port_memory_.of(Purpose::pipeline);
  routes_.partial_sums = reinterpret_cast<PartialSums*>(partial_sums_->data());
}

void InternodeLinks::connect(Group& group) {
  group.agree("clearing its partial sums", [&] {
    for (int channel = 0; channel < routes_.rings.channels; ++channel)
      manager_.driver().memory->fill(&routes_.partial_sums[channel].messages, 0, sizeof(Word));
  });
  auto opened = manager_.fabric().open_port(group, nodes_, port_memory_, server_);
  const std::scoped_lock lock(mutex_);
  port_ = std::move(opened);
}

void InternodeLinks::vacate() {
  std::unique_lock lock(mutex_);
  const auto old = std::exchange(port_, nullptr);
  lock.unlock();
  if (old) old->stop();
  manager_.driver().backing->vacate(*partial_sums_, Vacancy::is_stubbed);
}

void InternodeLinks::commit() { manager_.driver().backing->commit(*partial_sums_); }

std::shared_ptr<Port> InternodeLinks::port() const {
  const std::scoped_lock lock(mutex_);
  return port_;
}

void InternodeLinks::drain() const {
  if (const auto open = port()) open->drain();
}

}  // namespace ub::detail
