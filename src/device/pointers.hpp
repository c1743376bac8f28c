#pragma once

// For callers that have no manager, and so no GPU of their own. Neither function starts CUDA.

#include <optional>

#include <userbuffers/types.hpp>

namespace ub::detail {

/// The GPU that a pointer's memory is on. Nothing for host memory, pinned or not.
std::optional<int> gpu_holding(const void* pointer);

/// Waits for a stream of any GPU before host memory is written, but not for the default stream if
/// CUDA does not know that memory. Throws for a capture.
void wait_to_write(const void* pointer, Stream stream);

}  // namespace ub::detail
