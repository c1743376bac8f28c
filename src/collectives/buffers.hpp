#pragma once

// The checks on a call's buffers that need no knowledge of the heap. They throw `invalid_argument`.

#include <cstddef>
#include <optional>
#include <string_view>

namespace ub::detail {

struct Buffer {
  std::string_view name;  ///< As in "the input".
  const void* data = nullptr;
  std::size_t bytes = 0;

  /// Null for an empty one.
  [[nodiscard]] std::byte* pointer() const {
    return bytes == 0 ? nullptr : static_cast<std::byte*>(const_cast<void*>(data));
  }
};

/// Unless it is empty, it is not null and does not wrap around.
void check_address(const Buffer& buffer);

void check_alignment(const Buffer& buffer, std::size_t alignment);

/// They are disjoint, or `part` starts `allowed_offset` bytes into `whole`.
void check_overlap(const Buffer& whole, const Buffer& part,
                   std::optional<std::size_t> allowed_offset);

}  // namespace ub::detail
