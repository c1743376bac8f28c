#pragma once

// The suite in tests/suite is written once, as what each rank does. It runs with ranks as threads
// (tests/main.cpp) and as mpirun processes (mpi_tests/main.cpp), on both backends.

#include <gtest/gtest.h>

#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include "support/expectations.hpp"
#include "support/gpu.hpp"
#include "support/rank.hpp"
#include "support/trial.hpp"

namespace ub::test {

struct World {
  Backend backend;
  int size;

  friend std::ostream& operator<<(std::ostream& out, const World& world) {
    return out << (world.backend == Backend::cuda ? "cuda_" : "host_") << world.size;
  }
};

using Scenario = std::function<void(const Rank&)>;

// Each test program defines these two.
/// Of the sizes that a fixture wants, those that this program runs.
std::vector<int> offered_sizes(const std::vector<int>& wanted);
void run_world(const World& world, const Scenario& scenario);

/// Runs one rank, and turns an exception into a failure.
void run_rank(const Rank& rank, const Scenario& scenario);

class WorldTest : public testing::TestWithParam<World> {
 protected:
  void SetUp() override {
    if (GetParam().backend == Backend::cuda && gpu::count() == 0) GTEST_SKIP() << "no GPU";
  }
  static void run(const Scenario& scenario) { run_world(GetParam(), scenario); }
};

class AnyWorld : public WorldTest {};  ///< 1 to 8 ranks, and 16.
class Peers : public WorldTest {};     ///< 2, 3, 4 and 8.
class GpuPeers : public WorldTest {};  ///< The same, for what only CUDA has.
class Pair : public WorldTest {};

/// As errors name it.
inline std::string last_rank(const Rank& rank) { return "rank " + std::to_string(rank.size() - 1); }

inline constexpr std::array algorithms{Algorithm::packet, Algorithm::two_shot};
/// Counts of f32 that fit every packet scratch, and none.
inline constexpr std::size_t few = 1000;
inline constexpr std::size_t many = 300'007;

}  // namespace ub::test
