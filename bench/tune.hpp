#pragma once

#include "flags.hpp"

namespace ub::bench {

/// `ub-bench tune`. Collective over MPI_COMM_WORLD.
void tune(const TuneFlags& flags);

}  // namespace ub::bench
