// Sleep and recovery, from C.

#include <array>

#include "adapters/c_support.hpp"
#include "bootstrap/threads.hpp"

namespace ub::test {
namespace {

static_assert(UB_CONTENTS_KEEP == static_cast<int>(Contents::keep) &&
              UB_CONTENTS_DISCARD == static_cast<int>(Contents::discard));

ub_manager* manager_of(CRank& c) { return reinterpret_cast<ub_manager*>(&c.manager); }

TEST_P(Pair, AManagerFromCSleepsAndWakesWithItsContents) {
  run_rewiring([](const Rank& rank) {
    CRank c(rank);
    const Guarded data = c.buffer({1.0 + rank.index()});
    EXPECT_TRUE(refused(ub_suspend(manager_of(c), rank.is_last() ? 7 : UB_CONTENTS_KEEP),
                        UB_ERROR_INVALID_ARGUMENT, {"rank 1", "7"}));
    ok(ub_suspend(manager_of(c), UB_CONTENTS_KEEP));
    EXPECT_TRUE(refused(c.meet(), UB_ERROR_INVALID_STATE, {"asleep"}));
    int is_asleep = -1;
    ok(ub_manager_is_asleep(manager_of(c), &is_asleep));
    EXPECT_EQ(is_asleep, 1);
    ok(ub_resume(manager_of(c)));
    ok(ub_manager_is_asleep(manager_of(c), &is_asleep));
    EXPECT_EQ(is_asleep, 0);
    ok(ub_all_reduce(c.comm, data.data(), data.data(), 1, UB_F32, c.stream, nullptr));
    EXPECT_TRUE(data.holds(floats({3})));
  });
}

TEST_P(Pair, ACommunicatorFromCSleepsWhileTheHeapStaysUsable) {
  run_rewiring([](const Rank& rank) {
    CRank c(rank);
    ok(ub_communicator_suspend(c.comm));
    const Guarded data = c.buffer({1.0 + rank.index()});
    EXPECT_TRUE(refused(c.meet(), UB_ERROR_INVALID_STATE, {"asleep"}));
    ok(ub_communicator_resume(c.comm));
    ok(ub_all_reduce(c.comm, data.data(), data.data(), 1, UB_F32, c.stream, nullptr));
    EXPECT_TRUE(data.holds(floats({3})));
  });
}

TEST_P(Pair, ARecoveryFromCClearsAnAbort) {
  run_rewiring([](const Rank& rank) {
    Bootstrap inner = rank.bootstrap();
    const ub_bootstrap bootstrap = over(inner);
    CRank c(rank);
    rank.barrier();
    if (rank.is_last()) ok(ub_communicator_abort(c.comm, "on purpose"));
    EXPECT_TRUE(refused(c.meet(), UB_ERROR_ABORTED, {"on purpose"}));
    EXPECT_TRUE(refused(ub_recover(manager_of(c), nullptr, 0), UB_ERROR_INVALID_ARGUMENT,
                        {"bootstrap is NULL"}));
    ok(ub_recover(manager_of(c), &bootstrap, 0));
    ok(c.meet());
  });
}

/// Two ranks on the host, which this thread drives.
class CSleep : public testing::Test {
 protected:
  void SetUp() override {
    int ranks = 2;
    ok(ub_create_all(&ranks, &options, managers.data(), comms.data(), ranks));
  }
  void TearDown() override {
    for (ub_communicator* comm : comms) ub_communicator_destroy(comm);
    for (ub_manager* manager : managers) ok(ub_manager_destroy(manager));
  }

  ub_manager_options options = options_for(Backend::host);
  std::array<ub_manager*, 2> managers{};
  std::array<ub_communicator*, 2> comms{};
};

TEST_F(CSleep, OneThreadSuspendsAndResumesAllRanks) {
  ub_region* region = nullptr;
  ok(ub_suspend_all(managers.data(), 2, UB_CONTENTS_DISCARD));
  EXPECT_TRUE(refused(ub_allocate(managers[1], 256, nullptr, nullptr, &region),
                      UB_ERROR_INVALID_STATE, {"asleep"}));
  ok(ub_resume_all(managers.data(), 2));
  ok(ub_allocate(managers[1], 256, nullptr, nullptr, &region));
  ub_region_destroy(region);
}

TEST_F(CSleep, ANewcomerHasTheRankOfItsBlueprintAndWaitsOnlyToRecover) {
  const void* blueprint = nullptr;
  size_t bytes = 0;
  ok(ub_manager_get_blueprint(managers[1], &blueprint, &bytes));
  ub_manager* newcomer = nullptr;
  EXPECT_TRUE(refused(ub_manager_create_newcomer(blueprint, bytes - 1, &options, &newcomer),
                      UB_ERROR_INVALID_ARGUMENT, {"blueprint"}));
  EXPECT_TRUE(refused(ub_manager_create_newcomer(nullptr, bytes, &options, &newcomer),
                      UB_ERROR_INVALID_ARGUMENT, {"blueprint is NULL"}));
  ok(ub_manager_create_newcomer(blueprint, bytes, &options, &newcomer));
  auto info = sized<ub_manager_info>();
  ok(ub_manager_get_info(newcomer, &info));
  EXPECT_EQ(std::pair(info.rank, info.world_size), std::pair(1, 2));

  ub_communicator* comm = nullptr;
  ok(ub_communicator_create(newcomer, nullptr, &comm));
  ok(ub_barrier(comm, nullptr, nullptr));
  std::vector<Bootstrap> inner = thread_bootstraps(2);
  const ub_bootstrap bootstrap = over(inner[1]);
  const auto start = std::chrono::steady_clock::now();
  EXPECT_EQ(ub_recover(newcomer, &bootstrap, 50), UB_ERROR_TIMEOUT);
  EXPECT_LT(std::chrono::steady_clock::now() - start, 15s);
  ub_communicator_destroy(comm);
  ok(ub_manager_destroy(newcomer));
}

}  // namespace
}  // namespace ub::test
