#pragma once

#include "collectives/kernel/layout.hpp"

namespace ub::detail {

/// The kernel for a call, whose one parameter is a Call.
const void* all_reduce_kernel(Algorithm algorithm, DataType type, ReduceOp op, int world_size);

}  // namespace ub::detail
