#pragma once

#include <chrono>
#include <cstdint>

#include "base/rank_set.hpp"

namespace ub::detail {

/// Makes the ranks of a group that share a process leave a scope together, also when a step has
/// failed and the group can no longer meet. Its end waits for those that are still within theirs.
class JointExit {
 public:
  /// `group_id` is the manager's, and `members` are the world ranks that enter the scope.
  JointExit(std::uint64_t group_id, const RankSet& members, std::chrono::milliseconds timeout);
  JointExit(const JointExit&) = delete;
  JointExit& operator=(const JointExit&) = delete;
  ~JointExit();

 private:
  std::uint64_t ticket_;
  std::chrono::milliseconds timeout_;
};

}  // namespace ub::detail
