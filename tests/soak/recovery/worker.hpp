#pragma once

#include "soak/recovery/board.hpp"
#include "soak/runs.hpp"

namespace ub::soak {

/// The life of one process, which follows the orders in its seat until it is dismissed. It reports
/// the errors of the library there, and throws on a wrong result.
void work(const Plan& plan, Board& board, Seat& seat, int rank);

}  // namespace ub::soak
