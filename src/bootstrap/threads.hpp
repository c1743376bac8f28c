#pragma once

#include <cstddef>
#include <functional>

namespace ub::detail {

/// Runs `work(0)` to `work(count - 1)` at once, a thread each, and throws the first one's error.
/// Either all of them start or none does, so they may wait for each other.
void run_together(std::size_t count, const std::function<void(std::size_t)>& work);

}  // namespace ub::detail
