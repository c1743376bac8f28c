#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "device/driver.hpp"

namespace ub::detail {

/// The mappings of peers' registered memory.
///
/// Closing one waits for the GPU, and meanwhile holds up every launch in the process. That could
/// keep a kernel from the call that it waits for. So they are closed only within a registration,
/// a suspension or a recovery, or on another thread once the manager has ended.
class PeerAllocations {
 public:
  explicit PeerAllocations(std::shared_ptr<StreamDriver> streams) : streams_(std::move(streams)) {}
  PeerAllocations(const PeerAllocations&) = delete;
  PeerAllocations& operator=(const PeerAllocations&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): only for want of memory
  ~PeerAllocations() {
    for (auto& [token, mapping] : by_token_) streams_->keep_until({}, std::move(mapping));
  }

  void add(std::uint64_t token, MemoryPointer mapping) { by_token_[token] = std::move(mapping); }
  void close(std::uint64_t token) { by_token_.erase(token); }
  void close_all() { by_token_.clear(); }

 private:
  std::shared_ptr<StreamDriver> streams_;
  std::map<std::uint64_t, MemoryPointer> by_token_;
};

}  // namespace ub::detail
