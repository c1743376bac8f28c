#include "adapters/nccl/arena.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "adapters/nccl/abi.hpp"
#include "adapters/nccl/context.hpp"
#include "base/arithmetic.hpp"
#include "base/dynamic_library.hpp"
#include "base/fork.hpp"

namespace ub::detail::stand_in {
namespace {

struct Arenas {
  std::mutex mutex;
  bool are_closed = false;
  std::vector<std::weak_ptr<Arena>> all;
  /// Memory may outlive every communicator, so each allocation keeps its arena.
  std::map<void*, std::shared_ptr<Arena>> allocations;
};

/// The arenas that are alive.
std::vector<std::shared_ptr<Arena>> live_arenas() {
  auto& arenas = per_process<Arenas>();
  std::vector<std::shared_ptr<Arena>> live;
  const std::scoped_lock lock(arenas.mutex);
  for (const auto& weak : arenas.all) {
    if (auto arena = weak.lock()) live.push_back(std::move(arena));
  }
  return live;
}

bool are_closed() {
  auto& arenas = per_process<Arenas>();
  const std::scoped_lock lock(arenas.mutex);
  return arenas.are_closed;
}

}  // namespace

Arena::Arena(const std::shared_ptr<Family>& family, int device, std::size_t bytes)
    : family_(family),
      device_(device),
      is_on_gpu_(family->manager.backend() == Backend::cuda),
      region_(family->manager.allocate(bytes)) {}

void* Arena::allocate(std::size_t bytes) {
  const auto family = family_.lock();
  if (!family || bytes == 0 || bytes > region_.size()) return nullptr;
  try {
    const NoContext no_context;
    static_cast<void>(family->manager.allocate(0));  // It throws once the manager has failed.
  } catch (const Error&) {
    return nullptr;
  }
  bytes = round_up(bytes, window_alignment);
  const std::scoped_lock lock(mutex_);
  std::size_t start = 0;
  for (const auto& [begin, end] : taken_) {
    if (begin - start >= bytes) break;
    start = end;
  }
  if (region_.size() - start < bytes) return nullptr;
  taken_[start] = start + bytes;
  return static_cast<std::byte*>(region_.data()) + start;
}

void Arena::free(void* data) {
  const std::scoped_lock lock(mutex_);
  taken_.erase(static_cast<std::byte*>(data) - static_cast<std::byte*>(region_.data()));
}

std::optional<std::size_t> Arena::offset_of(const void* data) const {
  const std::size_t offset =
      reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(region_.data());
  return offset < region_.size() ? std::optional(offset) : std::nullopt;
}

bool Arena::is_current() const {
  if (!is_on_gpu_) return true;
  static auto* const current_device =
      DynamicLibrary("libcuda.so.1").require<int(int*)>("cuCtxGetDevice");
  int device = -1;
  return current_device(&device) == 0 && device == device_;
}

bool needs_arena(int device) {
  return !are_closed() && std::ranges::none_of(live_arenas(), [&](const auto& arena) {
    return arena->serves(device);
  });
}

void open_arena(const std::shared_ptr<Family>& family, int device) {
  const std::size_t bytes = family->manager.usage().capacity;
  if (bytes == 0) return;
  const NoContext no_context;
  family->arena = std::make_shared<Arena>(family, device, bytes);
  auto& arenas = per_process<Arenas>();
  const std::scoped_lock lock(arenas.mutex);
  std::erase_if(arenas.all, [](const auto& old) { return old.expired(); });
  arenas.all.push_back(family->arena);
}

void close_arenas() {
  auto& arenas = per_process<Arenas>();
  const std::scoped_lock lock(arenas.mutex);
  arenas.are_closed = true;
}

void* allocate_in_heap(std::size_t bytes) {
  if (are_closed()) return nullptr;
  for (const auto& arena : live_arenas()) {
    void* data = arena->is_current() ? arena->allocate(bytes) : nullptr;
    if (data == nullptr) continue;
    auto& arenas = per_process<Arenas>();
    const std::scoped_lock lock(arenas.mutex);
    arenas.allocations[data] = arena;
    return data;
  }
  return nullptr;
}

bool free_in_heap(void* data) {
  auto& arenas = per_process<Arenas>();
  std::unique_lock lock(arenas.mutex);
  auto allocation = arenas.allocations.extract(data);
  lock.unlock();
  if (!allocation) return false;
  allocation.mapped()->free(data);
  const std::weak_ptr arena = std::exchange(allocation.mapped(), nullptr);
  if (arena.expired()) finish_freeing();  // The heap has ended, and cudaDeviceReset may follow.
  return true;
}

std::optional<std::size_t> offset_in_heap(const void* data) {
  for (const auto& arena : live_arenas()) {
    if (const auto offset = arena->offset_of(data)) return offset;
  }
  return std::nullopt;
}

}  // namespace ub::detail::stand_in
