#pragma once

#include <memory>
#include <vector>

#include "communicator/communicator_core.hpp"

namespace ub::detail {

[[noreturn]] void throw_with_world_ranks(ManagerCore& manager, const Roster& roster,
                                         const Error& error);

/// Runs `steps` with a Group of the members, within the manager's set-up lock. Set-up numbers ranks
/// within its Group, so this adds their world ranks to an error.
template <class Steps>
auto among_members(ManagerCore& manager, const Roster& roster, Steps steps) {
  try {
    Group group = manager.group_of(roster);
    return steps(group);
  } catch (const Error& error) {
    throw_with_world_ranks(manager, roster, error);
  }
}

/// A communicator over some of a manager's ranks. Only those take part.
std::shared_ptr<CommunicatorCore> make_sub_group(const std::shared_ptr<ManagerCore>& manager,
                                                 const std::vector<int>& members,
                                                 const CommunicatorOptions& options);

/// The world ranks of those of the parent's ranks that give this `color`, in the order of their
/// keys. None for a negative one. Collective, over the parent.
std::vector<int> members_by_color(const CommunicatorCore& parent, int color, int key);

}  // namespace ub::detail
