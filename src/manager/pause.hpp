#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "manager/joint_exit.hpp"
#include "manager/scratch_owner.hpp"

namespace ub::detail {

class ManagerCore;

/// Takes some of a manager's ScratchOwners through sleep or recovery together. Only within the
/// manager's set-up lock. The collective steps are over a group that has all of their members.
class Pause {
 public:
  Pause(ManagerCore& manager, std::vector<std::shared_ptr<ScratchOwner>> owners)
      : manager_(manager), owners_(std::move(owners)) {}

  void interrupt(std::string_view reason) const;
  /// Until this object ends. It returns once the device is idle.
  void hold_calls();
  /// Collective. It holds the calls once every rank has queued its own. Throws if any has failed,
  /// or if a message would be lost.
  void drain(Group& group);
  void vacate(Whose whose) const;

  // Waking has four steps.
  /// Collective. Finds the owners that all of their members have. Only a recovery has `newcomers`.
  void agree_on_owners(Group& group, const RankSet& newcomers = {});
  void commit() const;
  /// Collective.
  void connect(Group& group, bool is_recovery) const;
  void admit_calls() const;

 private:
  /// An owner of any rank.
  struct JointOwner {
    /// Over all members: the latest call, and the sums of the chunks.
    ScratchOwner::Outline outline;
    RankSet holders;
    RankSet with_open_requests;
    ScratchOwner* own;  ///< Null on other ranks.

    [[nodiscard]] RankSet lacking() const { return outline.members.without(holders); }
  };

  /// In the same order on all ranks.
  std::vector<JointOwner> gather_owners(Group& group, std::string_view step,
                                        const std::function<void()>& first);

  ManagerCore& manager_;
  std::vector<std::shared_ptr<ScratchOwner>> owners_;
  std::vector<std::unique_lock<std::mutex>> holds_;
  MemoryPointer stub_;
  std::vector<JointOwner> joint_owners_;
  /// Ranks of one process share their mappings, and CUDA leaves a range unmapped while it gets
  /// other memory. A replay signals its peers even when asleep, so no rank may go on before that is
  /// over.
  std::optional<JointExit> exit_;
};

}  // namespace ub::detail
