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

/// While this lives, the end of either communicator ends this thread's waits in a manager's set-up.
class EndsWith {
 public:
  explicit EndsWith(const Entry& entry, const Entry* parent = nullptr);
  EndsWith(const EndsWith&) = delete;
  EndsWith& operator=(const EndsWith&) = delete;
  ~EndsWith();
};

/// Decides, alike on all ranks, whether a communicator that NCCL has just made is carried, and if
/// so gives `entry` its carrier. Collective. Throws if a rank is lost or late meanwhile. The
/// carrier's kernels fit the current context.
void set_up(Entry& entry, const std::shared_ptr<Meeting>& meeting, const Origin& origin = {});

}  // namespace ub::detail::stand_in
