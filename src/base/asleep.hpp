#pragma once

// The refusals of a manager that has given its memory back.

#include <string_view>

#include "base/fail.hpp"

namespace ub::detail {

[[noreturn]] inline void fail_since_asleep() {
  fail(ErrorCode::invalid_state, "the manager is asleep; call resume first");
}

/// The call may be one of another manager, or of none.
[[noreturn]] inline void fail_in_sleeping_heap(std::string_view argument) {
  fail(ErrorCode::invalid_state, "{} is in the heap of a manager that is asleep; call resume first",
       argument);
}

}  // namespace ub::detail
