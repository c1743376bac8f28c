#pragma once

#include <userbuffers/peers.hpp>

namespace ub::test {

/// A kernel of the user's: in each round, every rank's values move to the next rank and grow by 1.
/// This thread has the value at `index`.
USERBUFFERS_HOST_DEVICE inline void pass_round_the_ring(const ub::Peers& peers, int rounds,
                                                        int index) {
  for (int round = 0; round < rounds; ++round) {
    const int value = peers.at<int>(peers.rank)[index];
    if (!peers.barrier()) return;
    peers.at<int>((peers.rank + 1) % peers.world_size)[index] = value + 1;
    if (!peers.barrier()) return;
  }
}

}  // namespace ub::test
