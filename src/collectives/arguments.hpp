#pragma once

// The checks on a call's arguments that need no knowledge of the heap.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/fail.hpp"
#include "base/names.hpp"
#include "collectives/signature.hpp"

namespace ub::detail {

/// Gives the size of the message.
inline std::size_t check_reduction(std::size_t count, DataType type, ReduceOp op) {
  if (std::ranges::find(reducible_types, type) == reducible_types.end()) {
    fail(ErrorCode::invalid_argument,
         "the type {} cannot be reduced; f32, f16, bf16, f64, i32 and i64 can", name_of(type));
  }
  if (!is_known(op)) fail(ErrorCode::invalid_argument, "the op {} is not a ReduceOp", name_of(op));
  const std::size_t bytes = size_in_bytes(type, count);
  if (bytes > max_bytes) {
    fail(ErrorCode::invalid_argument, "a count of {} {} elements is more than 2^48 bytes", count,
         name_of(type));
  }
  return bytes;
}

inline void check_buffers(const void* input, const void* output, std::size_t bytes) {
  if (bytes == 0) return;
  const auto address_of = [bytes](const void* pointer, std::string_view argument) {
    const auto address = reinterpret_cast<std::uintptr_t>(pointer);
    if (address == 0) fail(ErrorCode::invalid_argument, "the {} is null", argument);
    if (address + bytes < address) {
      fail(ErrorCode::invalid_argument, "the {} ({}, {} bytes) overflows the address space",
           argument, pointer, bytes);
    }
    return address;
  };
  const std::uintptr_t from = address_of(input, "input");
  const std::uintptr_t to = address_of(output, "output");
  const std::uintptr_t distance = std::max(from, to) - std::min(from, to);
  if (distance != 0 && distance < bytes) {
    fail(ErrorCode::invalid_argument,
         "the input and the output partly overlap: they have {} bytes and start {} apart", bytes,
         distance);
  }
}

}  // namespace ub::detail
