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

  /// A kernel that gives up sets this at once. The host notes the cause when it sees it.
  [[nodiscard]] std::uint64_t* word() const {
    return reinterpret_cast<std::uint64_t*>(mailbox_->data());
  }

  void note(const Error& cause) {
    const std::scoped_lock lock(mutex_);
    if (!cause_) cause_ = cause;
    is_noted_ = true;
  }

  [[nodiscard]] bool a_kernel_gave_up() const {
    return std::atomic_ref(*word()).load(std::memory_order_acquire) != 0;
  }
  [[nodiscard]] bool is_set() const { return is_noted_ || a_kernel_gave_up(); }

  /// Why it is set.
  [[nodiscard]] Error cause() const {
    const std::scoped_lock lock(mutex_);
    return cause_.value_or(Error(ErrorCode::invalid_state, "its own check() says why"));
  }

  void check() const {
    if (!is_set()) return;
    const Error why = cause();
    throw Error(ErrorCode::invalid_state,
                fmt::format("a collective has failed ({}), and a late peer could still write to "
                            "this heap; make a new manager",
                            why.what()),
                why.rank());
  }

 private:
  MemoryPointer mailbox_;
  std::atomic<bool> is_noted_ = false;
  mutable std::mutex mutex_;
  std::optional<Error> cause_;
};

}  // namespace ub::detail
