#pragma once

#include <chrono>
#include <cstdint>

#include "support/world.hpp"

namespace ub::soak {

struct Plan {
  test::World world{Backend::host, 2};
  std::uint64_t seed = 1;
  std::chrono::milliseconds timeout{};
};

// Each prints what it saw, and says whether all was well.
bool soak(const Plan& plan, std::uint64_t calls);
/// Each run kills or stops one rank at a random moment, or amid a certain kind of call.
bool campaign(const Plan& plan, int runs);
/// One job is struck again and again, replaces its lost ranks, and recovers.
bool recover_often(const Plan& plan, int recoveries);

}  // namespace ub::soak
