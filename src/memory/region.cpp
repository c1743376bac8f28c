#include <utility>

#include <userbuffers/region.hpp>

#include "device/gpus.hpp"
#include "memory/directory.hpp"
#include "memory/heap.hpp"

namespace ub {

Region::Region(Region&& other) noexcept
    : heap_(std::move(other.heap_)), descriptor_(std::exchange(other.descriptor_, {})) {}

Region& Region::operator=(Region&& other) noexcept {
  Region taken(std::move(other));
  std::swap(heap_, taken.heap_);
  std::swap(descriptor_, taken.descriptor_);
  return *this;
}

Region::~Region() { reset(); }

void Region::reset() noexcept {
  void* address = std::exchange(descriptor_, {}).address;
  if (const auto heap = std::exchange(heap_, nullptr)) heap->drop(address);
}

void Region::reset(Stream stream) noexcept {
  void* address = std::exchange(descriptor_, {}).address;
  if (const auto heap = std::exchange(heap_, nullptr)) heap->drop(address, stream);
}

void Region::mark_used(Stream stream) const {
  if (heap_) heap_->add_user(data(), stream);
}

void* Region::release() noexcept {
  void* address = std::exchange(descriptor_, {}).address;
  if (const auto heap = std::exchange(heap_, nullptr)) heap->release(address);
  return address;
}

void mark_used(const void* pointer, Stream stream) {
  if (const auto heap = detail::heap_holding(pointer)) heap->add_user(pointer, stream);
}

bool is_asleep_at(const void* pointer) {
  if (!detail::Heap::is_any_asleep()) return false;
  const auto heap = detail::heap_holding(pointer);
  return heap && heap->is_asleep_at(pointer);
}

void finish_freeing() { detail::finish_freeing_on_gpus(); }

}  // namespace ub
