#pragma once

#include <span>
#include <vector>

#include "memory/heap.hpp"

namespace ub::detail {

/// A copy of a heap's regions in host memory, for the time in which the heap has no memory.
class SavedRegions {
 public:
  /// Of no region.
  SavedRegions() = default;
  /// No work may be using the regions.
  SavedRegions(const Heap& heap, BackingDriver& driver) : ranges_(heap.ranges_in_use()) {
    std::size_t bytes = 0;
    for (const auto range : ranges_) bytes += range.size();
    if (bytes == 0) return;
    copy_ = host_driver().memory->create_private(bytes);
    for_each([&](auto range, std::byte* copy) { driver.copy(copy, range.data(), range.size()); });
  }

  void restore(BackingDriver& driver) const {
    for_each([&](auto range, std::byte* copy) { driver.copy(range.data(), copy, range.size()); });
  }

 private:
  template <class Visit>
  void for_each(Visit visit) const {
    for (std::size_t at = 0; const auto range : ranges_) {
      visit(range, copy_->data() + at);
      at += range.size();
    }
  }

  std::vector<std::span<std::byte>> ranges_;
  MemoryPointer copy_;
};

}  // namespace ub::detail
