#include "manager/registry.hpp"

#include <utility>

#include "base/identity.hpp"

namespace ub::detail {

KnownAllocation::KnownAllocation(std::shared_ptr<Registry> registry, const Allocation& found,
                                 int free_row)
    : allocation(found), row(free_row), token(random_word()), registry_(std::move(registry)) {}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of memory
KnownAllocation::~KnownAllocation() { registry_->release(*this); }

void KnownAllocation::add_registration() {
  const std::scoped_lock lock(mutex_);
  if (is_mapped) registry_->set_readable_bytes(row, allocation.size);
  ++registrations_;
  ++registry_->registrations_;
}

void KnownAllocation::tell_kernels() {
  const std::scoped_lock lock(mutex_);
  registry_->set_readable_bytes(row, is_mapped && registrations_ != 0 ? allocation.size : 0);
}

// NOLINTNEXTLINE(bugprone-exception-escape): its caller holds this object
void KnownAllocation::remove_registration() noexcept {
  const std::scoped_lock lock(mutex_);
  --registry_->registrations_;
  if (--registrations_ != 0) return;
  try {
    hand_over_last_calls();
    registry_->set_readable_bytes(row, 0);
  } catch (const Error& error) {  // The GPU has failed, or CUDA has ended.
    registry_->failure_->note(error);
  }
}

void KnownAllocation::keep_for_graph(Stream stream) {
  std::unique_lock lock(mutex_);
  std::shared_ptr<void> hold = graphs_hold_.lock();
  if (!hold) graphs_hold_ = hold = std::make_shared<KnownAllocationPointer>(shared_from_this());
  lock.unlock();
  registry_->driver_.streams->keep_for_graph(stream, std::move(hold));
}

bool KnownAllocation::is_in_a_graph() {
  const std::scoped_lock lock(mutex_);
  return !graphs_hold_.expired();
}

void KnownAllocation::keep_for_call(const void* communicator, EventPointer end) {
  const std::scoped_lock lock(mutex_);
  last_calls_[communicator] = std::move(end);
  if (registrations_ == 0) hand_over_last_calls();  // The last has ended since the call found it.
}

void KnownAllocation::hand_over_last_calls() {
  std::vector<EventPointer> ends;
  for (auto& [communicator, end] : std::exchange(last_calls_, {})) {
    if (end && !end->done()) ends.push_back(std::move(end));
  }
  if (!ends.empty()) registry_->driver_.streams->keep_until(std::move(ends), shared_from_this());
}

Registry::Registry(Driver driver, MemoryPointer table, int local_index,
                   std::shared_ptr<ManagerFailure> failure)
    : driver_(std::move(driver)),
      table_(std::move(table)),
      local_index_(local_index),
      failure_(std::move(failure)) {}

void Registry::set_withdrawer(std::function<void(std::uint64_t)> withdraw) {
  const std::scoped_lock lock(mutex_);
  withdraw_ = std::move(withdraw);
}

void Registry::forget_peers() {
  for (const KnownAllocationPointer& known : all_known()) {
    known->is_exported = known->is_offered = false;
    if (known->is_mapped.exchange(false)) known->tell_kernels();
  }
  take_released();
}

KnownAllocationPointer Registry::for_input(const void* data, std::size_t bytes, Stream stream) {
  const bool is_captured = driver_.streams->inspect(stream).mode == StreamState::Mode::capturing;
  if (!is_captured && registrations_ == 0) return nullptr;
  std::optional<Allocation> allocation = driver_.ipc->find_exportable(data);
  // Virtual memory counts only while it is registered.
  const bool may_follow = is_captured && allocation;
  if (!allocation && registrations_ != 0) allocation = driver_.ipc->find_virtual(data);
  if (!allocation || bytes > allocation->size - allocation->offset_of(data)) return nullptr;
  KnownAllocationPointer known = find(*allocation, may_follow);
  return known && (may_follow || known->is_registered()) ? known : nullptr;
}

std::vector<KnownAllocationPointer> Registry::of_range(const void* data, std::size_t bytes,
                                                       Finder finder) {
  std::vector<KnownAllocationPointer> all;
  const auto* next = static_cast<const std::byte*>(data);
  for (const std::byte* end = next + bytes; next < end;) {
    const std::optional<Allocation> allocation = std::invoke(finder, driver_.ipc, next);
    KnownAllocationPointer known = allocation ? find(*allocation, true) : nullptr;
    if (!known) break;
    next = known->allocation.start + known->allocation.size;
    all.push_back(std::move(known));
  }
  return all;
}

std::vector<KnownAllocationPointer> Registry::all_known() {
  std::vector<KnownAllocationPointer> all;
  const std::scoped_lock lock(mutex_);  // It ends first, since the last holder of one takes it.
  all.reserve(by_id_.size());
  for (const auto& entry : by_id_) all.push_back(entry.second.lock());
  std::erase(all, nullptr);
  return all;
}

bool Registry::is_still_there(const KnownAllocation& known, Finder finder) const {
  const std::optional<Allocation> now = std::invoke(finder, driver_.ipc, known.allocation.start);
  return now && now->id == known.allocation.id;
}

std::vector<KnownAllocationPointer> Registry::of_graphs() {
  std::vector<KnownAllocationPointer> all = all_known();
  std::erase_if(all, [&](const KnownAllocationPointer& known) {
    return !known->is_in_a_graph() || !is_still_there(*known, &IpcDriver::find_exportable);
  });
  return all;
}

std::vector<KnownAllocationPointer> Registry::registered(Finder finder) {
  std::vector<KnownAllocationPointer> all = all_known();
  std::erase_if(all, [&](const KnownAllocationPointer& known) {
    return !known->is_registered() || !is_still_there(*known, finder);
  });
  return all;
}

std::vector<std::uint64_t> Registry::take_released() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(released_, {});
}

KnownAllocationPointer Registry::find(const Allocation& allocation, bool may_add) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = by_id_.find(allocation.id); found != by_id_.end()) {
    if (auto known = found->second.lock()) return known;
  }
  if (freed_rows_.empty() && first_unused_row_ < SegmentTable::rows)
    freed_rows_.push_back(first_unused_row_++);
  if (!may_add || freed_rows_.empty()) return nullptr;
  auto known =
      std::make_shared<KnownAllocation>(shared_from_this(), allocation, freed_rows_.back());
  freed_rows_.pop_back();
  by_id_[allocation.id] = known;
  return known;
}

void Registry::set_readable_bytes(int row, std::uint64_t bytes) const {
  auto* table = reinterpret_cast<SegmentTable*>(table_->data());
  driver_.memory->write(&table->entries[row][local_index_].size,
                        std::as_bytes(std::span(&bytes, 1)));
}

void Registry::release(const KnownAllocation& known) {
  const std::scoped_lock lock(mutex_);
  if (known.is_exported) released_.push_back(known.token);
  // After a failure nothing is closed, since a late peer may still read the memory.
  if (known.is_offered && !failure_->is_set()) withdraw_(known.token);
  std::erase_if(by_id_, [](const auto& entry) { return entry.second.expired(); });
  freed_rows_.push_back(known.row);
}

}  // namespace ub::detail
