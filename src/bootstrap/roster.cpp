#include "bootstrap/roster.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/fail.hpp"

namespace ub::detail {
namespace {

std::vector<int> all_ranks_of(const Nodes& world) {
  std::vector<int> ranks(world.world_size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace

Roster::Roster(const Nodes& world) : Roster(world, all_ranks_of(world)) { is_sub_group_ = false; }

Roster::Roster(const Nodes& world, std::vector<int> members) : members_(std::move(members)) {
  std::vector<int> labels;
  for (const int member : members_) {
    if (member < 0 || member >= world.world_size()) {
      fail(ErrorCode::invalid_argument, "a group's rank {} is not from 0 to {}", member,
           world.world_size() - 1);
    }
    if (std::ranges::count(members_, member) > 1)
      fail(ErrorCode::invalid_argument, "a group has rank {} more than once", member);
    labels.push_back(world.node_of(member));
  }
  const std::optional<int> rank = group_rank_of(world.rank());
  if (!rank) {
    fail(ErrorCode::invalid_argument,
         "rank {} is not among the group's ranks ({}), and only its members make a group",
         world.rank(), describe());
  }
  nodes_ = Nodes(labels, *rank);
  for (int index = 0; index < nodes_.world_size(); ++index)
    by_local_index_.push_back(members_[nodes_.rank_at(index)]);
  for (int other = 0; other < world.world_size(); ++other) {
    if (!group_rank_of(other)) by_local_index_.push_back(other);
  }
}

RankSet Roster::member_set() const {
  RankSet ranks;
  for (const int member : members_) ranks.add(member);
  return ranks;
}

std::optional<int> Roster::group_rank_of(int world_rank) const {
  const auto found = std::ranges::find(members_, world_rank);
  if (found == members_.end()) return std::nullopt;
  return static_cast<int>(found - members_.begin());
}

int Roster::set_up_rank_of(int world_rank) const {
  const int known = std::clamp(world_rank, 0, ranks_in_world() - 1);
  return group_rank_of(known).value_or(local_index_of(known));
}

int Roster::world_rank_of(int set_up_rank) const {
  return set_up_rank < std::ssize(members_) ? members_[set_up_rank] : world_rank_at(set_up_rank);
}

int Roster::local_index_of(int world_rank) const {
  return static_cast<int>(std::ranges::find(by_local_index_, world_rank) - by_local_index_.begin());
}

RankSet Roster::local_indices_of(const RankSet& world_ranks) const {
  RankSet local_indices;
  for (int index = 0; index < ranks_in_world(); ++index) {
    if (world_ranks.has(world_rank_at(index))) local_indices.add(index);
  }
  return local_indices;
}

RankSet Roster::world_ranks_at(const RankSet& local_indices) const {
  RankSet world_ranks;
  for (int index = 0; index < ranks_in_world(); ++index) {
    if (local_indices.has(index)) world_ranks.add(world_rank_at(index));
  }
  return world_ranks;
}

std::string Roster::name_of(int world_rank) const {
  if (!is_sub_group_) return fmt::format("rank {}", world_rank);
  const std::optional<int> rank = group_rank_of(world_rank);
  return rank ? fmt::format("rank {} (world rank {})", *rank, world_rank)
              : fmt::format("world rank {}", world_rank);
}

std::string Roster::describe() const {
  std::string text;
  for (const int member : members_) text += fmt::format("{}{}", text.empty() ? "" : " ", member);
  return text;
}

}  // namespace ub::detail
