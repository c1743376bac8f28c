#include "communicator/sub_group.hpp"

#include <algorithm>

#include "communicator/choice.hpp"

namespace ub::detail {

void throw_with_world_ranks(ManagerCore& manager, const Roster& roster, const Error& error) {
  std::optional<int> world_rank;
  if (const auto rank = error.rank()) world_rank = roster.world_rank_of(*rank);
  const Error named(
      error.code(),
      fmt::format("in the group of the world ranks {}: {}", roster.describe(), error.what()),
      world_rank, world_rank ? roster.group_rank_of(*world_rank) : std::nullopt);
  // Ranks outside the group hear of the cause in this way. Otherwise they would blame this rank,
  // once it has given up and left.
  if (error.code() == ErrorCode::peer_lost || error.code() == ErrorCode::timeout)
    manager.failure()->note(named);
  throw Error(named);
}

std::shared_ptr<CommunicatorCore> make_sub_group(const std::shared_ptr<ManagerCore>& manager,
                                                 const std::vector<int>& members,
                                                 const CommunicatorOptions& options) {
  const Roster roster(manager->nodes(), members);
  const Sizing sizing = sub_group_sizing(manager->placement().backend, roster.nodes().world_size(),
                                         manager->is_pinned());
  const auto setup = manager->begin_setup();
  return among_members(*manager, roster, [&](Group& group) {
    auto core = make_fork_safe<CommunicatorCore>(manager, roster, group, options, sizing);
    manager->add_scratch_owner(core);
    return core;
  });
}

std::vector<int> members_by_color(const CommunicatorCore& parent, int color, int key) {
  struct Choice {
    int color;
    int key;
  };
  const Roster& roster = parent.roster();
  if (parent.manager().is_alone()) {
    if (color < 0) return {};
    return parent.manager().next_in_blueprint(&Blueprint::Communicator::is_sub_group).world_ranks();
  }
  const auto setup = parent.shared_manager()->begin_setup();
  const auto choices = among_members(*parent.shared_manager(), roster, [&](Group& group) {
    return group.gather("splitting a communicator", [&] { return Choice{color, key}; });
  });
  std::vector<int> ranks;
  for (int rank = 0; rank < roster.nodes().world_size() && color >= 0; ++rank) {
    if (choices[rank].color == color) ranks.push_back(rank);
  }
  std::ranges::sort(ranks, {}, [&](int rank) { return std::pair(choices[rank].key, rank); });
  for (int& rank : ranks) rank = roster.members()[rank];
  return ranks;
}

}  // namespace ub::detail
