#pragma once

#include <span>

#include "soak/footprint.hpp"

namespace ub::soak {

/// Prints how one process's footprints, each taken after a recovery, have changed. Gives false if
/// any figure has grown.
bool stays_flat(int rank, std::span<const Footprint> samples);

}  // namespace ub::soak
