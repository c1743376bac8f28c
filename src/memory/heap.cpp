#include "memory/heap.hpp"

#include <algorithm>
#include <bit>
#include <chrono>
#include <thread>

#include "base/arithmetic.hpp"
#include "base/fail.hpp"
#include "base/limits.hpp"

namespace ub::detail {
namespace {

using Mode = StreamState::Mode;
using Mark = OrderedSpace::Mark;

/// How long a full heap waits for space that is on its way back. A destroyed graph lets go of its
/// memory about 0.1 ms later.
constexpr std::chrono::milliseconds full_heap_patience{20};

std::uintptr_t address_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

void check_options(const AllocateOptions& options) {
  if (options.alignment != 0 &&
      (!std::has_single_bit(options.alignment) || options.alignment > max_bytes)) {
    fail(ErrorCode::invalid_argument, "an alignment is 0 or a power of two up to 2^48, not {}",
         options.alignment);
  }
  if (options.when_full < WhenFull::fail || options.when_full > WhenFull::ordinary) {
    fail(ErrorCode::invalid_argument, "{} is not a WhenFull", static_cast<int>(options.when_full));
  }
}

/// Keeps the latest mark of each stream.
void add_mark(std::vector<Mark>& marks, Mark mark) {
  if (!mark.event) return;
  const bool is_crowded = marks.size() > 8;  // A long-lived region, and ever new streams.
  std::erase_if(marks, [&](const Mark& old) {
    return old.stream == mark.stream || (is_crowded && old.event->done());
  });
  marks.push_back(std::move(mark));
}

void append_events(const std::vector<Mark>& marks, std::vector<EventPointer>& events) {
  for (const Mark& mark : marks) events.push_back(mark.event);
}

}  // namespace

/// Owned by a graph. Its end is the end of that capture's holds.
class Heap::GraphHold {
 public:
  GraphHold(std::shared_ptr<Heap> heap, std::uint64_t capture)
      : heap_(std::move(heap)), capture_(capture) {}
  GraphHold(const GraphHold&) = delete;
  GraphHold& operator=(const GraphHold&) = delete;

  ~GraphHold() {
    const std::scoped_lock lock(heap_->mutex_);
    for (Allocation* allocation : heap_->graphs_[capture_]) heap_->end_hold(*allocation);
    heap_->graphs_.erase(capture_);
  }

 private:
  std::shared_ptr<Heap> heap_;
  std::uint64_t capture_;
};

Heap::Heap(Driver driver) : driver_(std::move(driver)), space_(driver_.streams) {}

Heap::~Heap() {
  std::vector<EventPointer> events = space_.pending_events();
  for (const auto& [address, allocation] : allocations_) append_events(allocation.marks, events);
  driver_.streams->keep_until(std::move(events),
                              std::make_shared<std::pair<std::vector<Segment>, Allocations>>(
                                  std::move(segments_), std::move(allocations_)));
}

void Heap::add_segment(MemoryPointer memory, std::size_t capacity) {
  const std::scoped_lock lock(mutex_);
  space_.add({address_of(memory->data()), capacity, static_cast<int>(segments_.size())}, {});
  segments_.push_back({std::move(memory), capacity});
  usage_.capacity += capacity;
}

Descriptor Heap::allocate(std::size_t bytes, Stream stream, const AllocateOptions& options) {
  check_options(options);
  if (bytes == 0) return {};
  const std::size_t alignment = std::max(options.alignment, granule);
  const StreamState state = usable_state(*driver_.streams, stream);
  if (state.mode == Mode::eager) mark_postponed(stream, state);

  Allocation allocation;
  allocation.stream = stream;
  allocation.origin = state;
  std::unique_lock lock(mutex_);
  const auto extent = bytes <= usage_.capacity
                          ? take_space(lock, round_up(bytes, granule), alignment, stream, state)
                          : std::nullopt;
  if (extent) {
    std::byte* base = segments_[static_cast<std::size_t>(extent->segment)].memory->data();
    const std::size_t offset = extent->address - address_of(base);
    allocation.descriptor = {base + offset, extent->segment, offset, bytes};
    usage_.in_use += extent->size;
    usage_.peak = std::max(usage_.peak, usage_.in_use);
  } else if (options.when_full == WhenFull::empty) {
    return {};
  } else if (options.when_full == WhenFull::ordinary && bytes <= max_bytes) {
    lock.unlock();
    allocation.ordinary = driver_.memory->create_private(bytes + alignment);
    const std::uintptr_t start = address_of(allocation.ordinary->data());
    allocation.descriptor = {allocation.ordinary->data() + (round_up(start, alignment) - start), -1,
                             0, bytes};
    lock.lock();
  } else {
    fail_full(bytes, alignment);
  }

  const Descriptor descriptor = allocation.descriptor;
  Allocation& stored =
      allocations_.emplace(address_of(descriptor.address), std::move(allocation)).first->second;
  try {
    if (state.mode == Mode::capturing) hold_for_graph(stored, stream, state);
  } catch (...) {
    finish_drop(lock, stored);
    throw;
  }
  return descriptor;
}

std::optional<OrderedSpace::Extent> Heap::take_space(std::unique_lock<std::mutex>& lock,
                                                     std::size_t size, std::size_t alignment,
                                                     Stream stream, StreamState state) {
  if (const auto extent = space_.take(size, alignment, stream, state)) return extent;
  const auto deadline = std::chrono::steady_clock::now() + full_heap_patience;
  const auto may_come_back = [&] {
    return usage_.in_use + size <= usage_.capacity &&
           (!graphs_.empty() || (state.mode == Mode::capturing && space_.has_pending()));
  };
  while (may_come_back() && std::chrono::steady_clock::now() < deadline) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    lock.lock();
    if (const auto extent = space_.take(size, alignment, stream, state)) return extent;
  }
  return std::nullopt;
}

void Heap::fail_full(std::size_t bytes, std::size_t alignment) const {
  const FreeSpace& free = space_.extents();
  const std::size_t held = usage_.capacity - usage_.in_use - free.total();
  fail(ErrorCode::out_of_memory,
       "the heap is full: {} bytes asked{}, {} free of {}, largest free {}{}{}; raise "
       "USERBUFFERS_HEAP_SIZE or call reserve",
       bytes, alignment > granule ? fmt::format(" at alignment {}", alignment) : "", free.total(),
       usage_.capacity, free.largest(), held > 0 ? fmt::format(", {} held by graphs", held) : "",
       free.largest() >= bytes && space_.has_pending()
           ? " (a capture cannot take space that queued work still uses)"
           : "");
}

void Heap::drop(void* address) noexcept {
  std::unique_lock lock(mutex_);
  finish_drop(lock, allocations_.find(address_of(address))->second);
}

void Heap::release(void* address) noexcept {
  const std::scoped_lock lock(mutex_);
  allocations_.find(address_of(address))->second.status = Allocation::Status::released;
}

void Heap::free(void* address) {
  std::unique_lock lock(mutex_);
  const auto found = allocations_.find(address_of(address));
  if (found == allocations_.end() || found->second.status == Allocation::Status::dropped) {
    fail(ErrorCode::invalid_argument, "cannot free {}: no live region of this heap starts there",
         address);
  }
  if (found->second.status == Allocation::Status::owned) {
    fail(ErrorCode::invalid_argument, "cannot free {}: a Region still owns it", address);
  }
  finish_drop(lock, found->second);
}

void Heap::finish_drop(std::unique_lock<std::mutex>& lock, Allocation& allocation) {
  allocation.status = Allocation::Status::dropped;
  ++allocation.holds;
  if (!allocation.ordinary) usage_.in_use -= round_up(allocation.descriptor.size, granule);
  const bool was_eager = allocation.origin.mode == Mode::eager;
  Stream stream = allocation.stream;

  // Without the lock, since a stream whose queue is full holds up its caller.
  lock.unlock();
  StreamState state = driver_.streams->inspect(stream);
  if (was_eager && state.mode == Mode::eager && state != allocation.origin) {
    // Another thread's per-thread default stream. The legacy stream waits for all of those.
    stream = Stream();
    state = driver_.streams->inspect(stream);
  }
  try {
    Mark mark{state.id, state.mode == Mode::eager ? driver_.streams->record(stream) : nullptr};
    lock.lock();
    add_mark(allocation.marks, std::move(mark));
    if (state.mode == Mode::capturing) hold_for_graph(allocation, stream, state);
  } catch (const Error&) {
    if (!lock) lock.lock();
    state.mode = Mode::unusable;
  }
  if (was_eager && state.mode != Mode::eager) {
    postponed_.emplace(stream.handle(), &allocation);
  } else {
    end_hold(allocation);
  }
}

void Heap::mark_postponed(Stream stream, StreamState state) {
  const std::scoped_lock lock(mutex_);
  const auto [first, last] = postponed_.equal_range(stream.handle());
  if (first == last) return;
  const Mark mark{state.id, driver_.streams->record(stream)};
  for (auto entry = first; entry != last; ++entry) {
    add_mark(entry->second->marks, mark);
    end_hold(*entry->second);
  }
  postponed_.erase(first, last);
}

void Heap::hold_for_graph(Allocation& allocation, Stream stream, StreamState state) {
  if (!graphs_.contains(state.id)) {
    driver_.streams->keep_for_graph(stream,
                                    std::make_shared<GraphHold>(shared_from_this(), state.id));
  }
  if (graphs_[state.id].insert(&allocation).second) ++allocation.holds;
}

void Heap::end_hold(Allocation& allocation) {
  if (--allocation.holds > 0 || allocation.status != Allocation::Status::dropped) return;
  const Descriptor& place = allocation.descriptor;
  const std::uintptr_t address = address_of(place.address);
  if (allocation.ordinary) {
    std::vector<EventPointer> events;
    append_events(allocation.marks, events);
    driver_.streams->keep_until(std::move(events), std::move(allocation.ordinary));
  } else {
    space_.add({address, round_up(place.size, granule), place.segment}, allocation.marks);
  }
  allocations_.erase(address);
}

Heap::Allocations::const_iterator Heap::holder_of(const void* pointer) const {
  auto found = allocations_.upper_bound(address_of(pointer));
  if (found == allocations_.begin()) return allocations_.end();
  --found;
  const bool is_live = found->second.status != Allocation::Status::dropped;
  const bool is_inside = address_of(pointer) - found->first < found->second.descriptor.size;
  return is_live && is_inside ? found : allocations_.end();
}

std::optional<Descriptor> Heap::find(const void* pointer) const {
  const std::scoped_lock lock(mutex_);
  const auto found = holder_of(pointer);
  if (found == allocations_.end() || found->second.ordinary) return std::nullopt;
  return found->second.descriptor;
}

std::optional<Location> Heap::locate(const void* pointer, std::size_t bytes,
                                     std::string_view argument) const {
  const std::uintptr_t address = address_of(pointer);
  const std::scoped_lock lock(mutex_);
  if (const auto found = holder_of(pointer); found != allocations_.end()) {
    const Descriptor& region = found->second.descriptor;
    const std::size_t skipped = address - found->first;
    if (bytes > region.size - skipped) {
      fail(ErrorCode::invalid_argument,
           "{} runs past its region: {} bytes from byte {} of a region of {}", argument, bytes,
           skipped, region.size);
    }
    if (found->second.ordinary) return std::nullopt;
    return Location{region.segment, region.offset + skipped};
  }
  for (const Segment& segment : segments_) {
    const std::uintptr_t base = address_of(segment.memory->data());
    if (address < base + segment.memory->size() && base < address + bytes) {
      fail(ErrorCode::invalid_argument,
           "{} ({}, {} bytes) reaches into the heap, but starts in no live region", argument,
           pointer, bytes);
    }
  }
  return std::nullopt;
}

void Heap::mark_used(const void* pointer, Stream stream, StreamState state,
                     const EventPointer& event) {
  if (state.mode == Mode::eager && !event) return;
  const std::scoped_lock lock(mutex_);
  const auto found = holder_of(pointer);
  if (found == allocations_.end()) return;
  Allocation& allocation = allocations_.at(found->first);
  if (state.mode == Mode::capturing) {
    hold_for_graph(allocation, stream, state);
  } else if (state != allocation.origin) {  // Its own stream is marked when it is dropped.
    add_mark(allocation.marks, {state.id, event});
  }
}

Usage Heap::usage() const {
  const std::scoped_lock lock(mutex_);
  return usage_;
}

}  // namespace ub::detail
