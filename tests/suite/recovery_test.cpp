// Forming a group again. ub-soak does it with ranks that are killed and stopped.

#include "support/expert_trial.hpp"
#include "support/pairwise.hpp"
#include "support/replay.hpp"
#include "support/worlds.hpp"

namespace ub::test {
namespace {

TEST_P(Peers, RecoveryClearsAMismatchAndKeepsRegionsGroupsAndGraphs) {
  run_rewiring([](const Rank& rank) {
    auto manager = rank.manager();
    std::atomic<int> failures = 0;
    Communicator comm(manager, {.on_error = [&](const Error& /*error*/) { ++failures; }});
    Communicator half = comm.split(rank.index() % 2).value();
    const Rank member = rank.within(half.world_ranks());
    const Trial kept(rank, manager, {many});
    const Trial of_half(member, manager, {few});
    const Replay replay(rank, comm, kept, many);
    for (int round = 1; round <= 2; ++round) {
      const Trial odd(rank, manager, {rank.is_last() ? few + 1 : few});
      rank.barrier();
      EXPECT_TRUE(fails([&] { (void)odd.run(comm); }, ErrorCode::mismatch));
      EXPECT_TRUE(eventually([&] { return failures == round; }));
      manager.recover(rank.bootstrap());
      EXPECT_TRUE(replay.run());
      EXPECT_TRUE(of_half.run(half));
      Communicator later(manager);
      EXPECT_TRUE(AllToAll(rank, manager, {few}).run(later));
    }
  });
}

TEST_P(Pair, RecoveryEndsAWaitingCallAndRefusesOldRequestsAndRoutings) {
  run_rewiring([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const ExpertStep step = ExpertStep::small();
    const ExpertTrial experts(rank, manager, comm, step);
    const Parcel parcel(rank, manager, 0, 1, !rank.is_last(), {many});
    const Trial trial(rank, manager, {few});
    experts.dispatch(comm);
    comm.synchronize(rank.stream());
    Request request = parcel.open(comm);
    rank.barrier();
    // So the ranks have made different numbers of calls.
    if (rank.is_last()) (void)error_from([&] { trial.enqueue(comm); });
    manager.recover(rank.bootstrap());

    EXPECT_TRUE(fails([&] { comm.wait(request, rank.stream()); }, ErrorCode::invalid_state,
                      {"before a recovery"}));
    request = {};
    parcel.enqueue(comm);
    EXPECT_TRUE(trial.run(comm));
    EXPECT_TRUE(parcel.verify());
    rank.barrier();
    const auto combine = [&] {
      experts.combine(comm);
      comm.synchronize(rank.stream());
    };
    EXPECT_TRUE(fails(combine, ErrorCode::invalid_argument, {"since any recovery"}));
    manager.recover(rank.bootstrap());
    EXPECT_TRUE(experts.run(comm));
  });
}

TEST_P(Pair, ARecoveryThatFailsAtAnyStepCanBeTriedAgainAlsoFromSleep) {
  if (GetParam().transport == "tcp") GTEST_SKIP() << "the other transport takes the same steps";
  run_rewiring([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const Trial kept(rank, manager, {many});
    for (int steps = 0;; ++steps) {
      if (steps == 0) manager.suspend();
      const Bootstrap real = rank.bootstrap();
      const auto gather = [real, left = steps](auto mine, auto all, auto timeout) mutable {
        real.all_gather()(mine, all, timeout);
        if (left-- == 0) throw std::runtime_error("the store is down");
      };
      const auto error =
          error_from([&] { manager.recover(callback_bootstrap(rank.index(), 2, gather)); });
      if (!error) break;
      EXPECT_TRUE(contains(error->what(), {"the store is down"}));
      EXPECT_TRUE(error_from([&] { comm.check(); }));
      if (manager.is_asleep()) {
        EXPECT_TRUE(fails([&] { manager.resume(); }, ErrorCode::invalid_state, {"only recover"}));
      }
    }
    EXPECT_TRUE(kept.run(comm));
  });
}

TEST_P(Pair, ACommunicatorThatARankDroppedAfterAFailureSaysThatItHasEnded) {
  run_rewiring([](const Rank& rank) {
    auto manager = rank.manager();
    std::optional<Communicator> comm(manager);
    const Trial odd(rank, manager, {rank.is_last() ? few + 1 : few});
    rank.barrier();
    EXPECT_TRUE(fails([&] { (void)odd.run(*comm); }, ErrorCode::mismatch));
    if (rank.is_last()) comm.reset();
    finish_freeing();
    manager.recover(rank.bootstrap());
    if (!comm) return;
    EXPECT_TRUE(fails([&] { odd.enqueue(*comm); }, ErrorCode::peer_lost, {"has ended", "rank 1"}));
  });
}

/// For a newcomer that shares its process, and so its account of the GPU's blocks, with other
/// ranks.
CommunicatorOptions with_few_blocks() { return {.max_blocks = 4}; }

/// What a rank of a server builds once.
struct Worker {
  Worker(const Rank& rank, UserBuffersManager made)
      : manager(std::move(made)),
        comm(manager, with_few_blocks()),
        half(comm.split(rank.index() % 2, 0, with_few_blocks()).value()),
        member(rank.within(half.world_ranks())),
        small(member, manager, {few}),
        large(rank, manager, {many}),
        replay_small(member, half, small, few),
        replay_large(rank, comm, large, many) {}

  UserBuffersManager manager;
  Communicator comm;
  Communicator half;
  Rank member;
  Trial small;
  Trial large;
  Replay replay_small;
  Replay replay_large;
};

TEST_P(Peers, ANewcomerWarmsUpAloneAndItsGraphsFitThoseOfTheSurvivors) {
  run_rewiring([](const Rank& rank) {
    std::optional<Worker> worker(std::in_place, rank, rank.manager());
    const std::vector<std::byte> blueprint = worker->manager.blueprint();
    EXPECT_TRUE(worker->replay_large.run());
    rank.barrier();
    if (rank.is_last()) {
      worker.reset();
      finish_freeing();
      worker.emplace(rank, UserBuffersManager::newcomer(blueprint, rank.options(16 << 20)));
      const AllToAll exchange(rank, worker->manager, {few});
      for (int call = 0; call < 10; ++call) {
        worker->large.enqueue(worker->comm);
        exchange.enqueue(worker->comm);
      }
      worker->comm.synchronize(rank.stream());
    } else {
      EXPECT_TRUE(fails([&] { (void)worker->replay_large.run(); }, ErrorCode::peer_lost));
    }
    const auto recover = [&] { worker->manager.recover(rank.bootstrap()); };
    if (!rank.are_processes()) {
      EXPECT_TRUE(fails(recover, ErrorCode::unsupported, {"shared a process"}));
      return;
    }
    recover();
    EXPECT_TRUE(worker->replay_large.run());
    EXPECT_TRUE(worker->replay_small.run());
    EXPECT_TRUE(AllToAll(rank, worker->manager, {few}).run(worker->comm));
    if (rank.is_last()) {
      EXPECT_EQ(worker->manager.blueprint(), blueprint);
    }
  });
}

// The old rank lives on, and stands for one that has stalled.
TEST_P(Trio, ANewcomerThatLacksACommunicatorIsNamedAndAReplacedRankReachesNothing) {
  run_rewiring([](const Rank& rank) {
    if (!rank.are_processes()) GTEST_SKIP() << "only a process can be replaced";
    auto manager = rank.manager();
    std::optional<Communicator> comm(manager);
    std::optional<Trial> trial(std::in_place, rank, manager, Message{many});
    const Region region = manager.allocate(few, rank.stream());
    rank.upload(region.data(), Bytes(few, std::byte{1}));
    const SharedRegion shared =
        rank.world().maps_all_heaps() ? manager.share(region.data()) : SharedRegion();
    std::optional<UserBuffersManager> newcomer;
    if (rank.is_last())
      newcomer = UserBuffersManager::newcomer(manager.blueprint(), rank.options());
    UserBuffersManager& joining = newcomer ? *newcomer : manager;
    void* const stale = rank.world().maps_all_heaps() ? shared.peers().data[0] : nullptr;
    rank.barrier();

    EXPECT_TRUE(fails([&] { joining.recover(rank.bootstrap()); }, ErrorCode::mismatch,
                      {"rank 2 has not made a communicator"}));
    if (rank.is_last()) {
      EXPECT_TRUE(fails([&] { (void)trial->run(*comm); }, ErrorCode::aborted, {"recover"}));
      comm.emplace(joining);
      trial.emplace(rank, joining, Message{many});
    }
    joining.recover(rank.bootstrap());
    if (rank.is_last() && stale != nullptr) rank.upload(stale, Bytes(few, std::byte{2}));
    EXPECT_TRUE(trial->run(*comm));
    rank.barrier();
    EXPECT_TRUE(fails([&] { manager.recover(rank.bootstrap()); },
                      rank.is_last() ? ErrorCode::invalid_state : ErrorCode::peer_lost,
                      {"rank 2 is a process that an earlier recovery has replaced"}));
    if (rank.is_last()) return;
    EXPECT_TRUE(same_bytes(rank.download(region.data(), few), Bytes(few, std::byte{1})));
    EXPECT_TRUE(fails([&] { (void)shared.peers(); }, ErrorCode::invalid_state, {"unshared"}));
  });
}

TEST_P(Pair, ANewcomersTemporaryCommunicatorCannotMakeTwoOthersSwapTheirPeers) {
  run_rewiring([](const Rank& rank) {
    auto manager = rank.manager();
    const Communicator first(manager, with_few_blocks());
    const Communicator second(manager, with_few_blocks());
    auto alone = UserBuffersManager::newcomer(manager.blueprint(), rank.options());
    std::optional<Communicator> temporary(alone);
    std::optional<Communicator> new_first(alone);
    temporary.reset();
    EXPECT_TRUE(fails([&] { const Communicator new_second(alone); }, ErrorCode::invalid_state,
                      {"must drop a temporary one"}));
    new_first.reset();
    finish_freeing();
    new_first.emplace(alone);
    const Communicator new_second(alone);
    EXPECT_EQ(alone.blueprint(), manager.blueprint());
  });
}

TEST_P(Pair, BadBlueprintsAndBootstrapsAreRefusedAndChangeNothing) {
  run_rewiring([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager, with_few_blocks());
    const auto newcomer = [&](std::span<const std::byte> blueprint) {
      return UserBuffersManager::newcomer(blueprint, rank.options());
    };
    std::vector<std::byte> blueprint = manager.blueprint();
    {
      auto alone = newcomer(blueprint);
      const Communicator first(alone, {.max_blocks = 1});
      EXPECT_TRUE(fails([&] { const Communicator second(alone); }, ErrorCode::invalid_argument,
                        {"the blueprint has no further"}));
      EXPECT_TRUE(fails([&] { alone.suspend(); }, ErrorCode::invalid_state, {"not joined"}));
    }
    blueprint.back() ^= std::byte{1};
    EXPECT_TRUE(
        fails([&] { (void)newcomer(blueprint); }, ErrorCode::invalid_argument, {"damaged"}));
    EXPECT_TRUE(fails([&] { (void)newcomer({}); }, ErrorCode::invalid_argument, {"no blueprint"}));
    EXPECT_TRUE(fails([&] { manager.recover(thread_bootstraps(1)[0]); },
                      ErrorCode::invalid_argument, {"the bootstrap has rank 0 of 1"}));
    EXPECT_TRUE(Trial(rank, manager, {many}).run(comm));
  });
}

}  // namespace
}  // namespace ub::test
