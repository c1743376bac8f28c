#pragma once

// The library's part of ncclCommSuspend and ncclCommResume, which follows NCCL's.

#include "adapters/nccl/side_table.hpp"

namespace ub::detail::stand_in {

/// Both are collective.
void suspend(Entry& entry, Carrier& carrier);
void resume(Entry& entry, Carrier& carrier);

/// Refuses a call. The library never hears of it, so the other ranks need not make it too.
[[noreturn]] void fail_suspended();

}  // namespace ub::detail::stand_in
