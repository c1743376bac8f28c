#pragma once

#include <cmath>
#include <cstddef>
#include <span>

namespace ub::bench {

/// The microseconds of both algorithms at one size.
struct Duel {
  std::size_t bytes = 0;
  double by_packets = 0;
  double in_two_shots = 0;
};

/// The size up to which packets give the least geometric mean over `duels`, whose sizes rise. So
/// one noisy size does not decide. 0 if two-shot is best throughout.
inline std::size_t crossover(std::span<const Duel> duels) {
  std::size_t limit = 0;
  double gain = 0;
  double best_gain = 0;
  for (const Duel& duel : duels) {
    gain += std::log(duel.in_two_shots / duel.by_packets);
    if (gain <= best_gain) continue;
    best_gain = gain;
    limit = duel.bytes;
  }
  return limit;
}

}  // namespace ub::bench
