#include "memory/heap.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <thread>
#include <utility>

#include "base/arithmetic.hpp"
#include "base/asleep.hpp"
#include "base/fail.hpp"
#include "base/limits.hpp"
#include "memory/directory.hpp"

namespace ub::detail {
namespace {

using namespace std::chrono_literals;

constinit std::atomic<int> sleeping_heaps = 0;

/// How long a full heap waits for space that may be on its way back. A destroyed graph lets go of
/// its memory about 0.1 ms later. A caller that has a way out should not pay much for that chance.
std::chrono::microseconds longest_wait(WhenFull when_full) {
  if (when_full == WhenFull::ordinary) return 0ms;
  return when_full == WhenFull::empty ? 500us : 20ms;
}

}  // namespace

void check_alignment(std::size_t alignment) {
  if (alignment != 0 && (!std::has_single_bit(alignment) || alignment > max_bytes)) {
    fail(ErrorCode::invalid_argument, "an alignment is 0 or a power of two up to 2^48, not {}",
         alignment);
  }
}

std::size_t Heap::Allocation::footprint() const {
  return ordinary ? 0 : round_up(descriptor.size, granule);
}

Heap::Heap(Driver driver)
    : driver_(std::move(driver)), space_(driver_.streams, FreeSpace::End::low) {
  if (driver_.device < 0) fork_hooks_.emplace(snapshot_hooks());
}

ForkHooks::Hooks Heap::snapshot_hooks() {
  const auto take = [this] {
    const std::scoped_lock lock(mutex_);
    if (is_asleep_) return;
    for (const MemoryPointer& segment : segments_) {
      std::vector<std::span<const std::byte>> regions;
      const auto end = allocations_.lower_bound(segment->data() + segment->size());
      for (auto found = allocations_.lower_bound(segment->data()); found != end; ++found) {
        regions.emplace_back(static_cast<const std::byte*>(found->first),
                             found->second.descriptor.size);
      }
      snapshots_.emplace_back(std::span(segment->data(), segment->size()), regions);
    }
  };
  // The segments' own hooks are newer, so they have run before `in_child` does.
  const auto install = [this] {
    for (Snapshot& snapshot : snapshots_) snapshot.install();
  };
  return {.before = take, .in_parent = [this] { snapshots_.clear(); }, .in_child = install};
}

Heap::~Heap() {
  fork_hooks_.reset();
  if (is_asleep_) --sleeping_heaps;
  std::vector<EventPointer> events = space_.pending_events();
  for (const auto& [address, allocation] : allocations_) append_events(allocation.marks, events);
  driver_.streams->keep_until(std::move(events),
                              std::make_shared<std::pair<std::vector<MemoryPointer>, Allocations>>(
                                  std::move(segments_), std::move(allocations_)));
}

void Heap::add_segment(MemoryPointer memory, std::size_t capacity) {
  const std::scoped_lock lock(mutex_);
  space_.add({address_of(memory->data()), capacity, static_cast<int>(segments_.size())}, {});
  segments_.push_back(listed(std::move(memory), weak_from_this()));
  usage_.capacity += capacity;
}

Descriptor Heap::allocate(std::size_t bytes, Stream stream, const AllocateOptions& options) {
  birth_.check();
  check_alignment(options.alignment);
  if (options.when_full < WhenFull::fail || options.when_full > WhenFull::ordinary) {
    fail(ErrorCode::invalid_argument, "{} is not a WhenFull", static_cast<int>(options.when_full));
  }
  const std::size_t alignment = std::max(options.alignment, granule);
  const Timeline timeline{stream, usable_state(*driver_.streams, stream)};

  Allocation allocation;
  allocation.origin = timeline;
  Lock lock(mutex_);
  mark_postponed(timeline);
  if (bytes == 0) return {};
  if (is_asleep_) fail_since_asleep();
  if (timeline.is_captured() && !graph_of(timeline).pool) set_pool(timeline, make_pool());
  const auto extent =
      bytes <= usage_.capacity
          ? take_space(lock, round_up(bytes, granule), alignment, options.when_full, allocation)
          : std::nullopt;
  if (extent) {
    std::byte* base = segments_[static_cast<std::size_t>(extent->segment)]->data();
    const std::size_t offset = extent->address - address_of(base);
    allocation.descriptor = {base + offset, extent->segment, offset, bytes};
    usage_.in_use += extent->size;
    usage_.peak = std::max(usage_.peak, usage_.in_use);
  } else if (options.when_full == WhenFull::empty) {
    return {};
  } else if (options.when_full == WhenFull::ordinary && bytes <= max_bytes) {
    lock.unlock();
    allocation.ordinary =
        listed(driver_.memory->create_private(bytes + alignment), weak_from_this());
    const std::uintptr_t start = address_of(allocation.ordinary->data());
    allocation.descriptor = {allocation.ordinary->data() + (round_up(start, alignment) - start), -1,
                             0, bytes};
    lock.lock();
  } else {
    fail_full(bytes, alignment);
  }

  const Descriptor descriptor = allocation.descriptor;
  const auto stored = allocations_.emplace(descriptor.address, std::move(allocation)).first;
  stored->second.self = stored;
  note_work(stored->second, timeline, nullptr);
  return descriptor;
}

std::optional<OrderedSpace::Extent> Heap::take_space(Lock& lock, std::size_t size,
                                                     std::size_t alignment, WhenFull when_full,
                                                     Allocation& allocation) {
  const Timeline& timeline = allocation.origin;
  const auto take = [&] {
    if (timeline.is_eager()) {
      const auto extent = space_.take_at_once(size, alignment, timeline);
      return extent ? extent : space_.take_after_waiting(size, alignment, timeline);
    }
    const std::shared_ptr<Pool>& pool = graph_of(timeline).pool;
    const auto extent = pool->take(size, alignment, timeline, space_);
    if (extent) allocation.pool = pool;
    return extent;
  };
  auto extent = take();
  if (extent) return extent;

  const auto deadline = std::chrono::steady_clock::now() + longest_wait(when_full);
  while (!extent && !graphs_.empty() && usage_.in_use + size <= usage_.capacity &&
         std::chrono::steady_clock::now() < deadline) {
    lock.unlock();
    std::this_thread::sleep_for(100us);
    lock.lock();
    extent = take();
  }
  return extent;
}

void Heap::fail_full(std::size_t bytes, std::size_t alignment) const {
  const FreeSpace& free = space_.extents();
  std::string details;
  if (const std::size_t held = held_by_graphs(); held > 0) {
    details += fmt::format(", {} held by graphs", held);
  }
  if (!postponed_.empty()) {
    details +=
        " (what was dropped during a capture comes back with that stream's next eager allocation, "
        "even of 0 bytes; what outlived its stream never does)";
  }
  if (free.largest() >= bytes && space_.has_pending()) {
    details += " (a capture cannot take space that queued work still uses)";
  }
  fail(ErrorCode::out_of_memory,
       "the heap is full: {} bytes asked{}, {} free of {}, largest free {}{}; raise "
       "USERBUFFERS_HEAP_SIZE or call reserve",
       bytes, alignment > granule ? fmt::format(" at alignment {}", alignment) : "", free.total(),
       usage_.capacity, free.largest(), details);
}

const Heap::Allocation* Heap::holder_of(const void* pointer) const {
  auto found = allocations_.upper_bound(pointer);
  if (found == allocations_.begin()) return nullptr;
  const auto& [address, allocation] = *--found;
  const bool is_live = allocation.status != Allocation::Status::dropped;
  const bool is_inside = address_of(pointer) - address_of(address) < allocation.descriptor.size;
  return is_live && is_inside ? &allocation : nullptr;
}

Heap::Allocation* Heap::holder_of(const void* pointer) {
  return const_cast<Allocation*>(std::as_const(*this).holder_of(pointer));
}

Heap::Allocation& Heap::live_region(const void* pointer, std::string_view purpose) {
  Allocation* allocation = holder_of(pointer);
  if (allocation == nullptr) {
    fail(ErrorCode::invalid_argument, "cannot {} {}: no live region of this heap holds it", purpose,
         pointer);
  }
  return *allocation;
}

std::optional<Descriptor> Heap::find(const void* pointer) const {
  const std::scoped_lock lock(mutex_);
  const Allocation* found = holder_of(pointer);
  if (found == nullptr || found->ordinary) return std::nullopt;
  return found->descriptor;
}

std::optional<Location> Heap::locate(const void* pointer, std::size_t bytes,
                                     std::string_view argument) const {
  const std::uintptr_t address = address_of(pointer);
  const std::scoped_lock lock(mutex_);
  if (const Allocation* found = holder_of(pointer)) {
    const Descriptor& region = found->descriptor;
    const std::size_t skipped = address - address_of(region.address);
    if (bytes > region.size - skipped) {
      fail(ErrorCode::invalid_argument,
           "{} runs past its region: {} bytes from byte {} of a region of {}", argument, bytes,
           skipped, region.size);
    }
    if (found->ordinary) return std::nullopt;
    if (is_asleep_) fail_in_sleeping_heap(argument);
    return Location{region.segment, region.offset + skipped};
  }
  for (const MemoryPointer& segment : segments_) {
    const std::uintptr_t base = address_of(segment->data());
    if (address < base + segment->size() && base < address + bytes) {
      fail(ErrorCode::invalid_argument,
           "{} ({}, {} bytes) reaches into the heap, but starts in no live region", argument,
           pointer, bytes);
    }
  }
  return std::nullopt;
}

void Heap::set_asleep(bool is_asleep) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(is_asleep_, is_asleep) != is_asleep) sleeping_heaps += is_asleep ? 1 : -1;
}

bool Heap::is_asleep_at(const void* pointer) const {
  const std::scoped_lock lock(mutex_);
  return is_asleep_ && std::ranges::any_of(segments_, [&](const MemoryPointer& segment) {
           return address_of(pointer) - address_of(segment->data()) < segment->size();
         });
}

bool Heap::is_any_asleep() { return sleeping_heaps != 0; }

std::vector<std::span<std::byte>> Heap::ranges_in_use() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::span<std::byte>> ranges;
  for (const auto& [address, allocation] : allocations_) {
    if (allocation.ordinary) continue;
    const std::span range(static_cast<std::byte*>(allocation.descriptor.address),
                          allocation.footprint());
    // Segments may be neighbours too, but no copy can span two.
    if (allocation.descriptor.offset != 0 && !ranges.empty() &&
        std::to_address(ranges.back().end()) == range.data()) {
      ranges.back() = {ranges.back().data(), ranges.back().size() + range.size()};
    } else {
      ranges.push_back(range);
    }
  }
  return ranges;
}

std::size_t Heap::held_by_graphs() const {
  std::size_t held = usage_.capacity - usage_.in_use - space_.extents().total();
  for (auto pin = pinned_.begin(); pin != pinned_.end(); pin = pinned_.upper_bound(*pin)) {
    if ((*pin)->status == Allocation::Status::dropped) held -= (*pin)->footprint();
  }
  return held;
}

Usage Heap::usage() const {
  const std::scoped_lock lock(mutex_);
  Usage usage = usage_;
  usage.graph_held = held_by_graphs();
  return usage;
}

}  // namespace ub::detail
