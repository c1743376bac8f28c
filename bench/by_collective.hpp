#pragma once

#include <concepts>

#include "collectives/list.hpp"

namespace ub::bench {

namespace collective = detail::collective;

/// The two halves of `moe`.
template <class C>
concept HalfOfMoe = std::same_as<C, collective::Dispatch> || std::same_as<C, collective::Combine>;

/// Runs the one of `cases` that takes the operation's description. Leaving a collective out is an
/// error at compile time.
template <class... Cases>
void by_collective(detail::Operation operation, Cases... cases) {
  struct Overloaded : Cases... {  // NOLINT(misc-multiple-inheritance)
    using Cases::operator()...;
  };
  detail::with_collective(operation, Overloaded{cases...});
}

}  // namespace ub::bench
