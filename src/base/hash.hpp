#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace ub::detail {

/// FNV-1a, which is the same in every build. Tuning tables store it.
inline std::uint64_t stable_hash(std::span<const std::byte> bytes,
                                 std::uint64_t hash = 0xcbf29ce484222325) {
  for (const std::byte byte : bytes)
    hash = (hash ^ static_cast<std::uint8_t>(byte)) * 0x100000001b3;
  return hash;
}

}  // namespace ub::detail
