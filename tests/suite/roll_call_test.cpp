// A set-up call of a live manager, to which one rank does not come. The managers wait for 30 s, so
// an error that is no time-out has come from the news.

#include <thread>

#include "support/worlds.hpp"

namespace ub::test {
namespace {

void expect_blame(const Rank& rank, const std::function<void()>& call, ErrorCode code,
                  const std::string& reason) {
  const auto error = error_from(call);
  ASSERT_TRUE(error);
  EXPECT_EQ(error->code(), code) << error->what();
  EXPECT_EQ(error->rank(), rank.size() - 1);
  EXPECT_TRUE(contains(error->what(), {last_rank(rank) + reason}));
}

TEST_P(Peers, AnAbortEndsThePeersSetUpCallsWithItsReason) {
  run([](const Rank& rank) {
    for (const bool reserves : {false, true}) {
      auto manager = rank.manager();
      Communicator comm(manager);
      rank.barrier();
      if (rank.is_last()) {
        std::this_thread::sleep_for(300ms);
        comm.abort("no weights");
      } else {
        expect_blame(
            rank, [&] { reserves ? manager.reserve(1) : (void)Communicator(manager); },
            ErrorCode::aborted, " aborted: no weights");
        expect_blame(rank, [&] { manager.reserve(1); }, ErrorCode::invalid_state, " aborted");
      }
      rank.barrier();
    }
  });
}

TEST_P(Peers, ASetUpCallNamesARankWhoseManagerHasEndedThoughItsCommunicatorLives) {
  run([](const Rank& rank) {
    std::optional manager = rank.manager();
    Communicator comm(*manager);
    if (rank.is_last()) {
      manager.reset();
    } else {
      expect_blame(
          rank, [&] { manager->reserve(1); }, ErrorCode::peer_lost, " has destroyed its manager");
    }
    comm.barrier(rank.stream());
    comm.synchronize(rank.stream());
  });
}

TEST_P(Pair, ASetUpCallNamesALateRankWhichIsToldWhenItComes) {
  if (GetParam().mapping == Mapping::nccl) GTEST_SKIP() << "NCCL may not start in so short a time";
  run([](const Rank& rank) {
    ManagerOptions options = rank.options();
    if (!rank.is_last()) options.timeout = 2s;
    UserBuffersManager manager(rank.bootstrap(), options);
    Communicator comm(manager, {.timeout = 30s});
    if (rank.is_last()) {
      rank.barrier();
      std::this_thread::sleep_for(200ms);  // For the news.
    }
    expect_blame(
        rank, [&] { manager.reserve(1); }, ErrorCode::timeout, " did not arrive within 2 s");
    if (!rank.is_last()) rank.barrier();
    EXPECT_TRUE(fails([&] { manager.reserve(1); }, ErrorCode::timeout, {"need a new manager"}));
    EXPECT_TRUE(Trial(rank, manager, {few}).run(comm));
  });
}

TEST_P(Pair, TheBootstrapsHookRunsWhileASetUpCallWaitsAndCanEndItOnEveryRank) {
  run([](const Rank& rank) {
    bool is_interrupted = false;
    const auto hook = [&] {
      if (is_interrupted) throw std::runtime_error("Ctrl-C");
    };
    UserBuffersManager manager(
        callback_bootstrap(rank.index(), rank.size(), rank.bootstrap().all_gather(), hook),
        rank.options());
    is_interrupted = rank.is_last();
    if (rank.is_last()) {
      EXPECT_TRUE(fails([&] { manager.reserve(1); }, ErrorCode::system, {"Ctrl-C"}));
    }
    rank.barrier();
    if (!rank.is_last()) {
      std::this_thread::sleep_for(200ms);  // For the news.
      expect_blame(
          rank, [&] { manager.reserve(1); }, ErrorCode::system, " stopped waiting: Ctrl-C");
    }
    rank.barrier();
  });
}

}  // namespace
}  // namespace ub::test
