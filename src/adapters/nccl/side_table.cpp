#include "adapters/nccl/side_table.hpp"

#include <atomic>
#include <unordered_map>
#include <utility>

#include "adapters/nccl/nccl.hpp"
#include "adapters/nccl/settings.hpp"
#include "base/fork.hpp"

namespace ub::detail::stand_in {
namespace {

struct Table {
  std::shared_mutex mutex;
  std::unordered_map<ncclComm*, EntryPointer> entries;
};

[[gnu::destructor]] void report_at_exit() {
  static_cast<void>(guarded([] {
    if (!wants_report()) return Result::success;
    for (const EntryPointer& entry : all_entries()) {
      if (const auto carrier = entry->carrier()) carrier->family->tally_staged_calls();
    }
    print_tally();
    return Result::success;
  }));
}

}  // namespace

ncclComm** Entry::place_for_child() {
  const std::scoped_lock lock(mutex_);
  return &children_.emplace_back();
}

std::shared_ptr<Carrier> Entry::carrier() const {
  const std::scoped_lock lock(mutex_);
  return carrier_;
}

void Entry::carry_by(std::shared_ptr<Carrier> carrier) {
  const std::scoped_lock lock(mutex_);
  check_not_ended();
  carrier_ = std::move(carrier);
}

std::shared_ptr<Carrier> Entry::forward_all(Verdict why) {
  const std::scoped_lock lock(mutex_);
  verdict_ = why;
  sleep_ = Sleep::awake;  // That is now NCCL's business alone.
  return std::exchange(carrier_, nullptr);
}

void Entry::add_op(int op) {
  const auto destroy = [op, weak = weak_from_this()](void* /*entry*/) {
    const EntryPointer entry = weak.lock();
    if (!entry) return;
    const std::shared_lock pin(entry->pins_);
    if (!entry->has_ended_) nccl().RedOpDestroy(op, entry->comm_);
  };
  const std::scoped_lock lock(mutex_);
  ops_.emplace(op, std::shared_ptr<void>(this, destroy));
}

bool Entry::remove_op(int op) {
  std::unique_lock lock(mutex_);
  const auto removed = ops_.extract(op);
  lock.unlock();
  return !removed.empty();
}

std::shared_ptr<void> Entry::find_op(int op) const {
  const std::scoped_lock lock(mutex_);
  const auto found = ops_.find(op);
  return found == ops_.end() ? nullptr : found->second;
}

void Entry::check_no_job() const {
  if (!has_job()) return;
  detail::fail(
      ErrorCode::invalid_argument,
      "the communicator is still in progress; wait until ncclCommGetAsyncError gives success");
}

std::optional<Failure> Entry::failure() {
  const std::scoped_lock lock(mutex_);
  if (failure_ || !carrier_) return failure_;
  const bool is_suspended = sleep_ != Sleep::awake;  // Another thread may be resuming it.
  try {
    carrier_->communicator.check();
  } catch (const Error& error) {
    if (is_suspended && error.code() == ErrorCode::invalid_state) return current_failure();
    failure_ = current_failure();
    carrier_->log_failure(error);
  }
  return failure_;
}

std::optional<Failure> Entry::lasting_failure() {
  if (!failure()) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  return failure_;
}

void Entry::fail(const Failure& failure) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = failure;
}

void Entry::clear_failure() {
  const std::scoped_lock lock(mutex_);
  failure_.reset();
}

std::shared_lock<std::shared_mutex> Entry::pin() {
  std::shared_lock lock(pins_);
  check_not_ended();
  return lock;
}

void Entry::check_not_ended() const {
  if (has_ended_) detail::fail(ErrorCode::aborted, "this rank has ended the communicator");
}

void Entry::end() {
  has_ended_ = true;
  const std::scoped_lock no_pins(pins_);
}

EntryPointer find_entry(ncclComm* comm) {
  auto& table = per_process<Table>();
  const std::shared_lock lock(table.mutex);
  const auto found = table.entries.find(comm);
  return found == table.entries.end() ? nullptr : found->second;
}

void add_entry(EntryPointer entry) {
  auto& table = per_process<Table>();
  const std::scoped_lock lock(table.mutex);
  table.entries[entry->comm()].swap(entry);
}

std::vector<EntryPointer> all_entries() {
  auto& table = per_process<Table>();
  const std::shared_lock lock(table.mutex);
  std::vector<EntryPointer> all;
  all.reserve(table.entries.size());
  for (const auto& [comm, entry] : table.entries) all.push_back(entry);
  return all;
}

void forget(Entry& entry) {
  entry.end();
  auto& table = per_process<Table>();
  const std::scoped_lock lock(table.mutex);
  const auto found = table.entries.find(entry.comm());
  if (found != table.entries.end() && found->second.get() == &entry) table.entries.erase(found);
}

}  // namespace ub::detail::stand_in
