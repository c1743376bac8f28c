#pragma once

#include <memory>

#include "adapters/nccl/meeting.hpp"
#include "adapters/nccl/side_table.hpp"

namespace ub::detail::stand_in {

/// The communicator that another was made from.
struct Origin {
  EntryPointer parent;               ///< Ending it ends the set-up too. May be null.
  std::shared_ptr<Carrier> carrier;  ///< One whose heap may be shared. May be null.
};

/// Decides, alike on all ranks, whether a communicator that NCCL has just made is carried, and if
/// so gives `entry` its carrier. Collective. Throws if a rank is lost or late meanwhile.
void set_up(Entry& entry, const std::shared_ptr<Meeting>& meeting, const Origin& origin = {});

}  // namespace ub::detail::stand_in
