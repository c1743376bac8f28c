#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <utility>

#include "base/fail.hpp"
#include "device/driver.hpp"

namespace ub::detail {

/// Whether any of a manager's collectives has failed. If so, it hands out nothing more.
class ManagerFailure {
 public:
  explicit ManagerFailure(MemoryPointer mailbox) : mailbox_(std::move(mailbox)) {}

  /// A kernel that gives up sets this at once. The host adds the cause when it sees it.
  [[nodiscard]] std::uint64_t* word() const {
    return reinterpret_cast<std::uint64_t*>(mailbox_->data());
  }

  void note(const Error& cause) {
    const std::scoped_lock lock(mutex_);
    if (!cause_) cause_ = cause;
    std::atomic_ref(*word()).store(1);
  }

  void check() const {
    if (std::atomic_ref(*word()).load(std::memory_order_acquire) == 0) return;
    const std::scoped_lock lock(mutex_);
    throw Error(ErrorCode::invalid_state,
                fmt::format("a collective has failed ({}), and a late peer could still write to "
                            "this heap; make a new manager",
                            cause_ ? cause_->what() : "its communicator's check() says why"),
                cause_ ? cause_->rank() : std::nullopt);
  }

 private:
  MemoryPointer mailbox_;
  mutable std::mutex mutex_;
  std::optional<Error> cause_;
};

}  // namespace ub::detail
