#pragma once

// Draws the calls of a mix. Each is checked against the tests' reference, and a wrong result throws
// std::logic_error.

#include <gtest/gtest.h>

#include <functional>
#include <random>

#include "support/rank.hpp"

namespace ub::soak {

/// The kinds of calls at which a campaign can aim, as bits. A call may be of none, or of two.
namespace family {
inline constexpr unsigned all_to_all = 1, sends = 2, experts = 4, sub_group = 8;
}  // namespace family

/// A call that is ready to be made.
struct Call {
  std::function<void(std::uint64_t seed)> load;
  std::function<void()> enqueue;
  std::function<void()> verify;
  unsigned families = 0;
};

/// A communicator, and this process as one of its ranks.
struct Party {
  test::Rank rank;
  Communicator comm;
  bool is_sub_group = false;
  bool is_light = false;  ///< Its calls leave out the rare, large sizes.
};

/// Throws std::logic_error unless the result is right.
void require(const testing::AssertionResult& result);

/// All ranks of the party pass the same `seed`. What may differ by rank comes from `own`.
Call draw_call(Party& party, UserBuffersManager& manager, std::uint64_t seed, std::mt19937_64& own);

}  // namespace ub::soak
