#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include <userbuffers/allocator.hpp>

#include "base/arithmetic.hpp"
#include "base/asleep.hpp"
#include "base/fork.hpp"
#include "base/limits.hpp"
#include "manager/access.hpp"
#include "manager/manager_core.hpp"

namespace ub {

using detail::address_of;
using detail::fail;

namespace {

std::size_t rounded(std::size_t bytes) {
  return bytes > detail::max_bytes ? bytes : detail::round_up<std::size_t>(bytes, 32);
}

detail::Driver driver_for(int device) {
  if (device == -1) return detail::host_driver();
  const detail::GpuSurvey& survey = detail::survey_gpus();
  if (device < 0 || std::cmp_greater_equal(device, survey.gpus.size())) {
    fail(ErrorCode::invalid_argument, "device {} does not exist: {} GPUs are visible{}{}", device,
         survey.gpus.size(), survey.gpus.empty() ? ", since " : "", survey.absence);
  }
  return detail::cuda_driver(device);
}

}  // namespace

struct Allocator::State {
  struct Entry {
    std::size_t size;
    std::size_t capacity;
    Stream stream;
    std::function<void(Stream)> release;
  };

  /// Throws for null, for a sleeping heap, and for a range that starts in a block and runs past it.
  void check_range(const void* pointer, std::size_t bytes, std::string_view what) const {
    birth.check();
    if (pointer == nullptr) fail(ErrorCode::invalid_argument, "{} is null", what);
    if (is_asleep_at(pointer)) detail::fail_in_sleeping_heap(what);
    const std::scoped_lock lock(mutex);
    auto found = blocks.upper_bound(pointer);
    if (found == blocks.begin()) return;
    const auto& [start, block] = *--found;
    const std::size_t skipped = address_of(pointer) - address_of(start);
    if (skipped < block.size && bytes > block.size - skipped) {
      fail(ErrorCode::invalid_argument,
           "{} runs past its block: {} bytes from byte {} of a block of {}", what, bytes, skipped,
           block.size);
    }
  }

  const detail::Driver driver;
  std::atomic<Stream> stream;
  mutable std::mutex mutex{};
  std::map<const void*, Entry> blocks{};
  const detail::Birth birth{};
  bool is_ending = false;
};

Allocator::Allocator(int device, Stream stream) : state_(new State{driver_for(device), stream}) {}

Allocator::~Allocator() {
  if (state_->birth.is_inherited()) {
    [[maybe_unused]] const State* parents = state_.release();
    return;
  }
  state_->is_ending = true;
  for (const auto& [address, block] : state_->blocks) {
    try {
      block.release(block.stream);
    } catch (...) {  // NOLINT(bugprone-empty-catch): CUDA has failed or ended, and took it along.
    }
  }
}

void* Allocator::allocate(std::size_t bytes, std::size_t alignment, Stream stream) {
  state_->birth.check();
  detail::check_alignment(alignment);
  if (bytes == 0) return nullptr;
  if (bytes > detail::max_bytes) {
    fail(ErrorCode::out_of_memory, "{} bytes asked, and a block has at most 2^48", bytes);
  }
  Block block = acquire(rounded(bytes), std::max(alignment, detail::Heap::granule), stream);
  if (block.data == nullptr) fail(ErrorCode::out_of_memory, "there is no room for {} bytes", bytes);
  const std::scoped_lock lock(state_->mutex);
  state_->blocks[block.data] = {rounded(bytes), rounded(bytes), stream, std::move(block.release)};
  return block.data;
}

void Allocator::deallocate(void* pointer, Stream stream) {
  if (pointer == nullptr || state_->birth.is_inherited()) return;  // Destructors call it.
  // Struck out first: once it is released, another thread may be given the same address.
  std::unique_lock lock(state_->mutex);
  auto block = state_->blocks.extract(pointer);
  lock.unlock();
  if (block.empty()) {
    fail(ErrorCode::invalid_argument, "cannot free {}: no block of this allocator starts there",
         pointer);
  }
  try {
    block.mapped().release(stream);
  } catch (...) {
    lock.lock();
    state_->blocks.insert(std::move(block));
    throw;
  }
}

void* Allocator::malloc(std::size_t bytes, bool set_zero) {
  void* pointer = allocate(bytes, 0, stream());
  try {
    if (set_zero) memset(pointer, 0, rounded(bytes));
  } catch (...) {
    free(&pointer);
    throw;
  }
  return pointer;
}

Allocator::Resize Allocator::classify(const void* pointer, std::size_t bytes) const {
  state_->birth.check();
  const std::scoped_lock lock(state_->mutex);
  const auto found = state_->blocks.find(pointer);
  if (found == state_->blocks.end() || rounded(bytes) > found->second.size) return Resize::increase;
  return rounded(bytes) == found->second.size ? Resize::reuse : Resize::decrease;
}

void* Allocator::re_malloc(void* pointer, std::size_t bytes, bool set_zero) {
  const Resize resize = classify(pointer, bytes);
  const bool is_known = contains(pointer);
  if (resize != Resize::reuse) {
    void* fresh = nullptr;
    try {
      fresh = malloc(bytes, set_zero);
      if (is_known) deallocate(pointer, stream());
      return fresh;
    } catch (const Error& error) {
      free(&fresh);
      // What fits in the old block must not fail for want of room.
      const std::scoped_lock lock(state_->mutex);
      const auto old = state_->blocks.find(pointer);
      if (error.code() != ErrorCode::out_of_memory || old == state_->blocks.end() ||
          rounded(bytes) > old->second.capacity) {
        throw;
      }
      old->second.size = rounded(bytes);
    }
  }
  if (set_zero) memset(pointer, 0, rounded(bytes));
  return pointer;
}

void Allocator::memset(void* pointer, int value, std::size_t bytes) {
  if (bytes == 0) return;
  state_->check_range(pointer, bytes, "the memory to fill");
  state_->driver.queue->fill(pointer, value, bytes, stream());
}

void Allocator::copy(void* to, const void* from, std::size_t bytes, Stream stream) {
  if (bytes == 0) return;
  state_->check_range(to, bytes, "the copy's destination");
  state_->check_range(from, bytes, "the copy's source");
  state_->driver.queue->copy(to, from, bytes, stream);
}

void Allocator::synchronize(Stream stream) {
  state_->birth.check();
  wait_for(*state_->driver.streams, stream);
}

bool Allocator::contains(const void* pointer) const {
  state_->birth.check();
  const std::scoped_lock lock(state_->mutex);
  return state_->blocks.contains(pointer);
}

Stream Allocator::stream() const { return state_->stream; }
void Allocator::set_stream(Stream stream) { state_->stream = stream; }
int Allocator::device() const noexcept { return state_->driver.device; }

HeapAllocator::HeapAllocator(const UserBuffersManager& manager, Stream stream, WhenFull when_full)
    : Allocator(manager.device(), stream),
      heap_(detail::Access::core(manager)->heap()),
      failure_(detail::Access::core(manager)->failure()),
      when_full_(when_full) {}

Allocator::Block HeapAllocator::acquire(std::size_t bytes, std::size_t alignment, Stream stream) {
  failure_->check();
  void* data = heap_->allocate(bytes, stream, {alignment, when_full_}).address;
  // At the end no caller vouches for the stream, so the heap checks that it is still the same.
  return {data, [data, heap = heap_, state = state_.get()](Stream on) {
            heap->drop(data, state->is_ending ? std::nullopt : std::optional(on));
          }};
}

DeviceAllocator::DeviceAllocator(int device, Stream stream) : Allocator(device, stream) {}

Allocator::Block DeviceAllocator::acquire(std::size_t bytes, std::size_t alignment, Stream stream) {
  const auto& queue = state_->driver.queue;
  auto* start =
      static_cast<std::byte*>(queue->allocate(bytes + alignment - detail::Heap::granule, stream));
  return {start + (detail::round_up(address_of(start), alignment) - address_of(start)),
          [start, queue](Stream on) { queue->free(start, on); }};
}

}  // namespace ub
