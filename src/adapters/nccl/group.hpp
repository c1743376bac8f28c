#pragma once

// NCCL's groups. Each thread has its own, and they nest. NCCL sees every start and end too, so that
// the calls that the stand-in does not know keep their groups.

#include <functional>

#include "adapters/nccl/batch.hpp"

namespace ub::detail::stand_in {

[[nodiscard]] bool is_in_group();

/// Runs `work` in this thread's group, or else in a group of its own. If it throws, the whole group
/// has no effect, as in NCCL.
Result in_group(const std::function<Result(Batch&)>& work);

}  // namespace ub::detail::stand_in
