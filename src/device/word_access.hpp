#pragma once

#include <cstdint>

namespace ub::detail {

/// One 64-bit word of a mapping, and its value.
struct WordAccess {
  std::uint64_t* address = nullptr;
  std::uint64_t value = 0;
};

}  // namespace ub::detail
