#pragma once

// The suite in tests/suite is written once, as what each rank does. It runs with ranks as threads
// (tests/main.cpp) and as mpirun processes (mpi_tests/main.cpp), on both backends.

#include <gtest/gtest.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "support/expectations.hpp"
#include "support/gpu.hpp"
#include "support/rank.hpp"
#include "support/trial.hpp"

namespace ub::test {

using Scenario = std::function<void(const Rank&)>;

// Each test program defines these two.
/// Whether this program runs a world that a fixture wants.
bool offers(const World& world);
void run_world(const World& world, const Scenario& scenario);

/// Runs one rank, and turns an exception into a failure.
void run_rank(const Rank& rank, const Scenario& scenario);

class WorldTest : public testing::TestWithParam<World> {
 protected:
  void SetUp() override;
  static void run(const Scenario& scenario) { run_world(GetParam(), scenario); }
  /// For what needs a pointer to every peer's heap.
  static void run_on_mapped_heaps(const Scenario& scenario) {
    if (!GetParam().maps_all_heaps()) GTEST_SKIP() << "it needs a pointer to every heap";
    run(scenario);
  }
  /// For what puts other memory behind the same addresses.
  static void run_rewiring(const Scenario& scenario) {
    if (GetParam().mapping == Mapping::nccl) GTEST_SKIP() << "NCCL owns the addresses";
    run(scenario);
  }
  static void run_on_one_node(const Scenario& scenario) {
    if (GetParam().spans_nodes()) GTEST_SKIP() << "it is about one node";
    run(scenario);
  }

 private:
  std::optional<ScopedVariable> transport_;
};

// Unless it says otherwise, each has worlds of one node and of several.
class AnyWorld : public WorldTest {};  ///< 1 to 8 ranks, and 16.
class Peers : public WorldTest {};     ///< 2, 3, 4 and 8.
class GpuPeers : public WorldTest {};  ///< The same, for what only CUDA has.
class Pair : public WorldTest {};
class Trio : public WorldTest {};
class Quartet : public WorldTest {};
class SeveralNodes : public WorldTest {};  ///< 4 ranks, never on one node.
class GreenPair : public WorldTest {};     ///< On one node, in green contexts of 8 multiprocessors.

/// Under `pinned` the heap is staged too, so that count says nothing about where a buffer is.
void expect_staged_calls(const Rank& rank, const UserBuffersManager& manager, std::uint64_t calls);

/// As errors name it.
inline std::string last_rank(const Rank& rank) { return "rank " + std::to_string(rank.size() - 1); }

inline constexpr std::array algorithms{Algorithm::packet, Algorithm::two_shot};
/// Counts of f32 that fit every packet scratch, and none.
inline constexpr std::size_t few = 1000;
inline constexpr std::size_t many = 300'007;

}  // namespace ub::test
