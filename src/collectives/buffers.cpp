#include "collectives/buffers.hpp"

#include <algorithm>
#include <cstdint>

#include "base/fail.hpp"

namespace ub::detail {
namespace {

std::uintptr_t start_of(const Buffer& buffer) {
  return reinterpret_cast<std::uintptr_t>(buffer.data);
}

}  // namespace

void check_address(const Buffer& buffer) {
  if (buffer.bytes == 0) return;
  if (buffer.data == nullptr) fail(ErrorCode::invalid_argument, "{} is null", buffer.name);
  if (start_of(buffer) + buffer.bytes < start_of(buffer)) {
    fail(ErrorCode::invalid_argument, "{} ({}, {} bytes) overflows the address space", buffer.name,
         buffer.data, buffer.bytes);
  }
}

void check_alignment(const Buffer& buffer, std::size_t alignment) {
  if (reinterpret_cast<std::uintptr_t>(buffer.pointer()) % alignment == 0) return;
  fail(ErrorCode::invalid_argument, "{} ({}) is not aligned to {} bytes", buffer.name, buffer.data,
       alignment);
}

void check_overlap(const Buffer& whole, const Buffer& part,
                   std::optional<std::size_t> allowed_offset) {
  const std::uintptr_t begin = std::max(start_of(whole), start_of(part));
  const std::uintptr_t end = std::min(start_of(whole) + whole.bytes, start_of(part) + part.bytes);
  if (begin >= end || start_of(part) - start_of(whole) == allowed_offset) return;
  fail(ErrorCode::invalid_argument, "{} ({}, {} bytes) and {} ({}, {} bytes) overlap{}", whole.name,
       whole.data, whole.bytes, part.name, part.data, part.bytes,
       allowed_offset
           ? fmt::format(", and the second does not start at byte {} of the first", *allowed_offset)
           : "");
}

}  // namespace ub::detail
