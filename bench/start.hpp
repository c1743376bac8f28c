#pragma once

#include <string>

#include <userbuffers/communicator.hpp>

#include "platform.hpp"

namespace ub::bench {

// All are collective over MPI_COMM_WORLD. They fill in ub-bench's defaults, over which the
// USERBUFFERS_ variables win.

/// With an empty heap.
UserBuffersManager start_manager(ManagerOptions options = {});
Communicator start_communicator(UserBuffersManager& manager, CommunicatorOptions options = {});

/// The heading under which the library looks for this job in a tuning table.
std::string name_job(const Platform& platform);

}  // namespace ub::bench
