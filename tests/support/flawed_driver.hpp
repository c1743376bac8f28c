#pragma once

// A manager whose last rank has the real driver, with one flaw that a test can switch on and off.

#include <atomic>
#include <optional>

#include "support/rank.hpp"

namespace ub::test {

enum class Flaw {
  none,
  create,
  share,
  map,
  pin,
  private_mapping,
  no_path,
  no_path_at_all,  ///< The driver also refuses to pin the caller's memory.
  late_clearing,
  stuck,
  dead,
  backing,       ///< New memory behind old addresses is refused, once `backings_left` are used up.
  slow_backing,  ///< The same, and giving memory back takes 50 ms.
  // The driver claims peer access, and copies work. But within a kernel...
  late_stores,     ///< ...stores to a peer show only once the kernel has ended,
  flags_overtake,  ///< ...or a flag shows before its data.
  late_self_test,  ///< The path is sound, and other work holds up the first kernel.
};

/// While this is set, a driver with the flaw `stuck` does not return from a write.
inline std::atomic<bool> is_stuck = false;

inline std::atomic<int> backings_left = 0;
/// The ranges of scratch memory that a driver with the flaw `slow_backing` has given back.
inline std::atomic<int> slowly_stubbed = 0;

/// The log is off, and `mapping` replaces the world's.
UserBuffersManager flawed_manager(const Rank& rank, const Flaw& flaw,
                                  std::optional<Mapping> mapping = {},
                                  Network network = Network::automatic);

/// A new communicator gives a small and a large sum rightly.
void expect_working(const Rank& rank, UserBuffersManager& manager);

}  // namespace ub::test
