#include "adapters/torch/segments.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "base/fail.hpp"
#include "base/fork.hpp"

namespace ub::pytorch {
namespace {

using detail::fail;

/// The functions take no context, so each group gets a function of its own.
constexpr std::size_t slots = 64;
/// What PyTorch's allocator promises its tensors.
constexpr std::size_t alignment = 512;

struct Segments {
  std::mutex mutex;
  std::array<std::weak_ptr<Group>, slots> groups;
  std::map<void*, Region> regions;
};

/// Not destroyed at exit, when PyTorch may still free some.
Segments& segments() { return detail::per_process<Segments>(); }

/// PyTorch passes an exception on to the caller, where null would become a vague lack of memory.
void* allocate(std::size_t slot, std::size_t bytes, int device, Stream stream) {
  std::unique_lock lock(segments().mutex);
  const std::shared_ptr<Group> group = segments().groups[slot].lock();
  lock.unlock();
  if (!group) fail(ErrorCode::invalid_state, "the manager of this mem_pool has been finalized");
  if (device != group->device()) {
    fail(ErrorCode::invalid_argument, "this mem_pool is for cuda:{}, and was used on cuda:{}",
         group->device(), device);
  }
  Region region = group->heap()->allocate(bytes, stream, {alignment, WhenFull::ordinary});
  void* data = region.data();
  lock.lock();
  segments().regions.emplace(data, std::move(region));
  lock.unlock();
  return data;
}

template <std::size_t Slot>
void* allocate_in(std::size_t bytes, int device, CUstream_st* stream) {
  return allocate(Slot, bytes, device, stream);
}

void free_segment(void* segment, std::size_t /*bytes*/, int /*device*/, CUstream_st* /*stream*/) {
  std::unique_lock lock(segments().mutex);
  const auto taken = segments().regions.extract(segment);
  lock.unlock();
}

}  // namespace

SegmentFunctions segment_functions(const std::shared_ptr<Group>& group) {
  static constexpr auto functions = []<std::size_t... Slot>(std::index_sequence<Slot...>) {
    return std::array{&allocate_in<Slot>...};
  }(std::make_index_sequence<slots>());

  const std::scoped_lock lock(segments().mutex);
  auto& groups = segments().groups;
  auto* slot = std::ranges::find_if(groups, &std::weak_ptr<Group>::expired);
  if (slot == groups.end()) {
    fail(ErrorCode::unsupported, "at most {} managers can have a mem_pool at a time", slots);
  }
  *slot = group;
  return {functions[slot - groups.begin()], free_segment};
}

}  // namespace ub::pytorch
