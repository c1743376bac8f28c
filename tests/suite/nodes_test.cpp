// What only a job of several nodes has. The rest of the suite runs on such worlds too.

#include <map>

#include "support/worlds.hpp"

namespace ub::test {
namespace {

TEST_P(SeveralNodes, TheManagerNamesTheNodesAndTheTransport) {
  const std::map<std::string_view, std::string> nodes{
      {"aabb", "0 1 | 2 3"}, {"aaab", "0 1 2 | 3"}, {"abcd", "0 | 1 | 2 | 3"}};
  run([&](const Rank& rank) {
    const std::string text = rank.manager().describe();
    EXPECT_TRUE(contains(text, {"the nodes are " + nodes.at(rank.world().nodes)}));
    EXPECT_EQ(contains(text, {"tcp/lo"}), rank.world().transport == "tcp") << text;
  });
}

TEST_P(SeveralNodes, WithTheNetworkOffCreationFailsOnEveryRank) {
  run([](const Rank& rank) {
    ManagerOptions options = rank.options();
    options.network = Network::off;
    EXPECT_TRUE(fails([&] { UserBuffersManager(rank.bootstrap(), options); },
                      ErrorCode::unsupported, {"on node a", "on node b", "the network is off"}));
  });
}

TEST_P(SeveralNodes, WithNoTransportBetweenTheNodesCreationFailsOnEveryRank) {
  const ScopedVariable transport("UCX_TLS", "self");
  run([](const Rank& rank) {
    EXPECT_TRUE(fails([&] { (void)rank.manager(); }, ErrorCode::unsupported, {"UCX"}));
  });
}

TEST_P(SeveralNodes, SharingIsRefusedAndChangesNothing) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const Trial trial(rank, manager, {many});
    EXPECT_TRUE(fails([&] { (void)manager.share(trial.input()); }, ErrorCode::unsupported,
                      {"no pointer reaches another node"}));
    EXPECT_TRUE(trial.run(comm));
  });
}

TEST_P(SeveralNodes, NoRankLeavesABarrierBeforeTheLateOneHasCome) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    for (int late = 0; late < rank.size(); ++late) {
      const auto start = std::chrono::steady_clock::now();
      rank.barrier();
      if (rank.index() == late) rank.delay(60ms);
      comm.barrier(rank.stream());
      comm.synchronize(rank.stream());
      EXPECT_GE(std::chrono::steady_clock::now() - start, 59ms);
    }
  });
}

TEST_P(SeveralNodes, OnlyARankWithPeersOnItsNodeStages) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    EXPECT_TRUE(Trial(rank, manager, {many}).run(comm));
    EXPECT_EQ(manager.usage().staged_calls, 0U);
    EXPECT_TRUE(Trial(rank, manager, {many}, {.input_outside = true}).run(comm));
    EXPECT_EQ(manager.usage().staged_calls, rank.is_alone() ? 0U : 1U);
  });
}

TEST_P(SeveralNodes, ATimeOutNamesTheAbsentRankWhoeverWaitsInBetween) {
  run([](const Rank& rank) {
    // In "aabb" each of these waits for the other only through a third.
    for (const auto& [impatient, absent] : {std::pair{0, 3}, {1, 2}, {3, 1}}) {
      auto manager = rank.manager();
      Communicator comm(manager, {.timeout = rank.index() == impatient ? 700ms : 30s});
      const Trial trial(rank, manager, {few});
      rank.barrier();
      if (rank.index() != absent) {
        EXPECT_TRUE(fails([&] { (void)trial.run(comm); }, ErrorCode::timeout,
                          {"rank " + std::to_string(absent) + " timed out"}));
      }
      rank.barrier();
    }
  });
}

}  // namespace
}  // namespace ub::test
