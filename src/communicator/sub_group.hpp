#pragma once

#include <memory>
#include <vector>

#include "communicator/communicator_core.hpp"

namespace ub::detail {

/// A communicator over some of a manager's ranks. Only those take part.
std::shared_ptr<CommunicatorCore> make_sub_group(const std::shared_ptr<ManagerCore>& manager,
                                                 const std::vector<int>& members,
                                                 const CommunicatorOptions& options);

/// The world ranks of those of the parent's ranks that give this `color`, in the order of their
/// keys. None for a negative one. Collective, over the parent.
std::vector<int> members_by_color(const CommunicatorCore& parent, int color, int key);

}  // namespace ub::detail
