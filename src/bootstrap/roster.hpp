#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/rank_set.hpp"
#include "bootstrap/nodes.hpp"

namespace ub::detail {

/// Which of a manager's ranks a communicator has. A *world rank* is the manager's number for a
/// rank.
///
/// Kernels know members by their local indices in `nodes()`. The other world ranks have the indices
/// after those, so that a fault can name any rank of the world.
class Roster {
 public:
  /// All ranks of the world.
  explicit Roster(const Nodes& world);
  /// A sub-group. Throws unless `members` has this rank, and world ranks only, each once.
  Roster(const Nodes& world, std::vector<int> members);

  /// Of the members, numbered within the group.
  [[nodiscard]] const Nodes& nodes() const { return nodes_; }
  [[nodiscard]] bool is_sub_group() const { return is_sub_group_; }
  /// The world rank of each.
  [[nodiscard]] const std::vector<int>& members() const { return members_; }
  [[nodiscard]] RankSet member_set() const;
  [[nodiscard]] int own_world_rank() const { return members_[nodes_.rank()]; }
  [[nodiscard]] int ranks_in_world() const { return static_cast<int>(by_local_index_.size()); }

  [[nodiscard]] std::optional<int> group_rank_of(int world_rank) const;
  /// The errors of set-up number ranks within the group. There a culprit outside the group goes by
  /// its local index, which is higher than any member's rank. `world_rank` may come from a peer.
  [[nodiscard]] int set_up_rank_of(int world_rank) const;
  [[nodiscard]] int world_rank_of(int set_up_rank) const;
  [[nodiscard]] int local_index_of(int world_rank) const;
  [[nodiscard]] int world_rank_at(int local_index) const { return by_local_index_[local_index]; }
  [[nodiscard]] RankSet local_indices_of(const RankSet& world_ranks) const;
  [[nodiscard]] RankSet world_ranks_at(const RankSet& local_indices) const;

  /// For errors: "rank 3", or in a sub-group "rank 1 (world rank 3)" or "world rank 2".
  [[nodiscard]] std::string name_of(int world_rank) const;
  /// The members, as in "1 3".
  [[nodiscard]] std::string describe() const;

 private:
  std::vector<int> members_;
  Nodes nodes_;
  std::vector<int> by_local_index_;
  bool is_sub_group_ = true;
};

}  // namespace ub::detail
