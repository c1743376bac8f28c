#pragma once

#include <functional>

namespace ub::detail {

/// Runs a clean-up that may block on a thread of its own. The process waits a few seconds for it
/// at exit. It is left undone once the process is exiting, or where no thread can start.
void clean_up_in_background(std::function<void()> work) noexcept;

}  // namespace ub::detail
