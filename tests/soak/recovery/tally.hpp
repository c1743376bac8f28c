#pragma once

#include <vector>

#include "soak/job.hpp"
#include "soak/recovery/strike.hpp"

namespace ub::soak {

/// What a run of recoveries has seen.
struct Tally {
  /// By kind, and by the phase in which the strike found its victim.
  std::array<std::array<int, phase_names.size()>, static_cast<int>(Strike::Kind::none)> strikes{};
  int recoveries = 0;      ///< That followed a strike, and gave all ranks a right sum.
  int false_timeouts = 0;  ///< Rounds that failed before their strike.
  int sleeps = 0;
  std::uint64_t calls = 0;
  std::vector<Clock::duration> outages;  ///< From a kill until every rank has had a right sum.

  void print() const;
};

}  // namespace ub::soak
