#pragma once

#include <cstddef>

#include <userbuffers/manager.hpp>

#include "adapters/nccl/context.hpp"

namespace ub::detail::stand_in {

/// Where a call whose buffers overlap keeps a copy. All such calls of a communicator share it,
/// since they run one at a time. Only those calls touch it, and they keep it alive for their
/// streams and graphs.
class SpareMemory {
 public:
  SpareMemory() = default;
  SpareMemory(SpareMemory&&) = default;
  /// The program may have destroyed the stream that the region was allocated on.
  ~SpareMemory() {
    if (region_.size() == 0) return;
    const NoContext no_context;
    region_.reset(Stream());
  }

  std::byte* at_least(std::size_t bytes, UserBuffersManager& manager, Stream stream) {
    if (region_.size() < bytes) {
      region_.reset(stream);
      region_ = manager.allocate(bytes, stream, {.when_full = WhenFull::ordinary});
    }
    return static_cast<std::byte*>(region_.data());
  }

 private:
  Region region_;
};

}  // namespace ub::detail::stand_in
