#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "base/fail.hpp"
#include "device/driver.hpp"

namespace ub::detail {

/// Whether any of a manager's collectives or barriers has failed. If so, it hands out nothing more.
class ManagerFailure {
 public:
  /// Something whose kernels can give up.
  class Source {
   public:
    virtual ~Source() = default;
    /// Calls `note` if one has.
    virtual void note_report() = 0;
  };

  explicit ManagerFailure(MemoryPointer mailbox) : mailbox_(std::move(mailbox)) {}

  /// A kernel that gives up sets this, after its own report.
  [[nodiscard]] std::uint64_t* word() const {
    return reinterpret_cast<std::uint64_t*>(mailbox_->data());
  }

  void add_source(std::weak_ptr<Source> source) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(sources_, [](const auto& old) { return old.expired(); });
    sources_.push_back(std::move(source));
  }

  /// The first cause is the one that stays.
  void note(const Error& cause) {
    const std::scoped_lock lock(mutex_);
    if (!cause_) cause_ = cause;
    is_noted_ = true;
  }

  /// For a recovery, once no kernel is running and every source has noted its own cause.
  void clear() {
    const std::scoped_lock lock(mutex_);
    std::atomic_ref(*word()).store(0);
    cause_.reset();
    is_noted_ = false;
  }

  [[nodiscard]] bool a_kernel_gave_up() const {
    return std::atomic_ref(*word()).load(std::memory_order_acquire) != 0;
  }
  [[nodiscard]] bool is_noted() const { return is_noted_; }
  [[nodiscard]] bool is_set() const { return is_noted() || a_kernel_gave_up(); }

  /// Why it is set.
  [[nodiscard]] Error cause() const {
    std::unique_lock lock(mutex_);
    const auto sources = cause_ ? decltype(sources_)() : sources_;
    lock.unlock();
    for (const auto& weak : sources) {
      if (const auto source = weak.lock()) source->note_report();
    }
    lock.lock();
    return cause_.value_or(Error(ErrorCode::aborted, "a peer's manager has failed"));
  }

  void check() const {
    if (!is_set()) return;
    const Error why = cause();
    throw Error(ErrorCode::invalid_state,
                fmt::format("a collective has failed ({}), and a late peer could still write to "
                            "this heap; recover, or make a new manager",
                            why.what()),
                why.rank());
  }

 private:
  MemoryPointer mailbox_;
  std::atomic<bool> is_noted_ = false;
  mutable std::mutex mutex_;
  std::optional<Error> cause_;
  std::vector<std::weak_ptr<Source>> sources_;
};

}  // namespace ub::detail
