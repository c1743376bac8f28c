// Giving the memory back, and taking it again.

#include <fstream>

#include <userbuffers/allocator.hpp>
#include <userbuffers/stream_reader.hpp>

#include "support/expert_trial.hpp"
#include "support/flawed_driver.hpp"
#include "support/norm_trial.hpp"
#include "support/pairwise.hpp"
#include "support/prepared.hpp"
#include "support/replay.hpp"
#include "support/worlds.hpp"

namespace ub::test {
namespace {

constexpr Placing ordinary{.input_outside = true, .output_outside = true};

testing::AssertionResult is_refused_in_sleep(const std::function<void()>& work) {
  return fails(work, ErrorCode::invalid_state, {"asleep"});
}

TEST_P(AnyWorld, RegionsCommunicatorsAndGraphsOutliveASleep) {
  run_rewiring([](const Rank& rank) {
    auto manager = rank.manager();
    manager.reserve(rank.index() % 2 << 20);
    Communicator comm(manager);
    Communicator half = comm.split(rank.index() % 2).value();
    const Rank member = rank.within(half.world_ranks());
    Trial small(rank, manager, {few}, ordinary);
    Trial large(rank, manager, {many});
    const Replay replay_small(rank, comm, small, few);
    const Replay replay_large(rank, comm, large, many);
    rank.barrier();  // Making a graph can wait for a peer's kernel.
    // Calls go by the parity of their number, so sleep must follow both an odd and an even one.
    for (std::uint64_t seed = 0;
         const Contents contents : {Contents::keep, Contents::keep, Contents::discard}) {
      large.load(++seed);
      EXPECT_TRUE(AllToAll(rank, manager, {few}).run(comm));
      manager.suspend(contents);
      if (rank.is_last()) manager.suspend(contents);
      if (rank.is_last()) rank.delay(5ms);
      manager.resume();
      if (rank.is_last()) manager.resume();
      EXPECT_TRUE(contents == Contents::keep ? replay_large.run()
                                             : Trial(rank, manager, {many}).run(comm));
      EXPECT_TRUE(replay_small.run());
      EXPECT_TRUE(Trial(member, manager, {many}).run(half));
    }
  });
}

TEST_P(Pair, SuspendingWaitsForACallThatIsQueuedOnAnotherStream) {
  run_rewiring([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const Trial trial(rank, manager, {many});
    if (rank.is_last()) rank.delay(200ms, 1);
    trial.enqueue(comm, 1);
    manager.suspend();
    manager.resume();
    EXPECT_TRUE(trial.verify());
  });
}

TEST_P(Pair, CallsAndReplaysAreRefusedWhileAsleepAndChangeNothing) {
  run_rewiring([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    Communicator other(manager);
    Trial small(rank, manager, {few}, ordinary);
    Trial large(rank, manager, {many}, ordinary);
    const Replay replay_small(rank, comm, small, few);
    const Replay replay_large(rank, other, large, many);
    manager.suspend();
    comm.check();
    if (rank.is_last()) {
      EXPECT_TRUE(is_refused_in_sleep([&] { small.enqueue(comm); }));
      EXPECT_TRUE(
          is_refused_in_sleep([&] { (void)comm.isend({small.input(), 1, DataType::f32, 0}); }));
      EXPECT_TRUE(is_refused_in_sleep([&] { (void)manager.allocate(1, rank.stream()); }));
      for (const Replay* replay : {&replay_small, &replay_large, &replay_small})
        EXPECT_TRUE(is_refused_in_sleep([&] { (void)replay->run(); }));
      EXPECT_TRUE(small.output_is_nan());
      EXPECT_TRUE(large.output_is_nan());
    }
    EXPECT_TRUE(is_refused_in_sleep([&] { manager.reserve(1); }));
    EXPECT_TRUE(is_refused_in_sleep([&] { const Communicator late(manager); }));
    manager.resume();
    EXPECT_TRUE(replay_small.run());
    EXPECT_TRUE(replay_large.run());
  });
}

TEST_P(Pair, NoPartOfTheLibraryTouchesASleepingHeap) {
  run_rewiring([](const Rank& rank) {
    auto manager = rank.manager();
    auto awake = rank.manager();
    Communicator comm(awake);
    HeapAllocator allocator(manager);
    void* data = allocator.malloc(256);
    const auto outside = rank.ordinary(256);
    const SharedRegion shared =
        rank.world().maps_all_heaps() ? manager.share(data) : SharedRegion();
    StreamReader reader;
    reader.open("/proc/self/exe");
    manager.suspend();
    EXPECT_TRUE(
        is_refused_in_sleep([&] { comm.all_reduce(data, data, 1, DataType::f32, rank.stream()); }));
    EXPECT_TRUE(is_refused_in_sleep([&] { (void)awake.register_memory(data, 256); }));
    EXPECT_TRUE(is_refused_in_sleep([&] { allocator.memset(data, 0, 256); }));
    EXPECT_TRUE(
        is_refused_in_sleep([&] { allocator.copy(outside.get(), data, 256, rank.stream()); }));
    EXPECT_TRUE(
        is_refused_in_sleep([&] { allocator.copy(data, outside.get(), 256, rank.stream()); }));
    EXPECT_TRUE(is_refused_in_sleep([&] { (void)reader.read(data, 256, rank.stream()); }));
    if (rank.world().maps_all_heaps()) {
      EXPECT_TRUE(is_refused_in_sleep([&] { (void)shared.peers(); }));
    }
    manager.resume();
    EXPECT_TRUE(Trial(rank, manager, {few}).run(comm));
  });
}

TEST_P(Pair, OnlyTheHeapItselfSleeps) {
  run_rewiring([](const Rank& rank) {
    auto manager = rank.manager();
    auto awake = rank.manager();
    const Region inside = manager.allocate(256, rank.stream());
    const Region elsewhere = awake.allocate(256, rank.stream());
    const Region beyond = manager.allocate(manager.usage().capacity + 1, rank.stream(),
                                           {.when_full = WhenFull::ordinary});
    manager.suspend();
    EXPECT_TRUE(is_asleep_at(inside.data()));
    EXPECT_FALSE(is_asleep_at(elsewhere.data()));
    EXPECT_FALSE(is_asleep_at(beyond.data()));
    EXPECT_FALSE(is_asleep_at(nullptr));
    manager.resume();
    EXPECT_FALSE(is_asleep_at(inside.data()));
  });
}

TEST_P(GpuPeers, AGraphOfEveryKindOfCallIsRefusedWhileAsleepAndRightAfterwards) {
  run_rewiring([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const int next = (rank.index() + 1) % rank.size();
    const int previous = (rank.index() + rank.size() - 1) % rank.size();
    const std::vector<Parcel> ring{{rank, manager, rank.index(), next, true, {many}, true},
                                   {rank, manager, previous, rank.index(), false, {many}, true}};
    const AllToAll exchange(rank, manager, {few}, ordinary);
    const ExpertStep step = ExpertStep::small();
    const ExpertTrial experts(rank, manager, comm, step, true);
    CombineArguments combine = experts.combine_arguments();
    const std::size_t bytes = step.layout.capacity * rank.size() * step.hidden * 2;
    const auto rows = rank.ordinary(bytes);  // The trial has them in the heap.
    rank.upload(rows.get(), rank.download(std::exchange(combine.input, rows.get()), bytes));
    NormTrial norm(rank, manager,
                   {.form = {.rows = 4, .hidden = 4096, .type = DataType::bf16, .epsilon = 1e-5F}},
                   {.outside = ~0U});
    EXPECT_TRUE(norm.learn(comm));
    const gpu::Graph graph = gpu::capture(rank.stream(), [&] {
      enqueue_batch(rank, comm, ring);
      exchange.enqueue(comm);
      experts.dispatch(comm);
      comm.combine(combine, rank.stream());
      norm.enqueue(comm);
    });
    manager.suspend();
    graph(rank.stream());
    EXPECT_TRUE(fails([&] { comm.synchronize(rank.stream()); }, ErrorCode::invalid_state));
    EXPECT_TRUE(ring[1].is_nan());
    EXPECT_TRUE(exchange.output_is_nan());
    EXPECT_TRUE(experts.output_is_nan());
    manager.resume();
    graph(rank.stream());
    comm.synchronize(rank.stream());
    EXPECT_TRUE(ring[1].verify());
    EXPECT_TRUE(exchange.verify());
    EXPECT_TRUE(experts.verify_combine());
    EXPECT_TRUE(norm.verify());
  });
}

TEST_P(Pair, SuspendingIsRefusedWhileAMessageIsOnItsWay) {
  run_rewiring([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager, {.buffer_sends = true});
    const Parcel parcel(rank, manager, 0, 1, !rank.is_last(), {few});
    if (parcel.sends()) parcel.enqueue(comm);
    EXPECT_TRUE(fails([&] { manager.suspend(); }, ErrorCode::invalid_state, {"not yet received"}));
    Request request;
    if (!parcel.sends()) request = parcel.open(comm);
    EXPECT_TRUE(fails([&] { manager.suspend(); }, ErrorCode::invalid_state, {"a request"}));
    comm.wait(request, rank.stream());
    manager.suspend();
    manager.resume();
    EXPECT_TRUE(parcel.verify());
  });
}

TEST_P(Pair, ARefusalOfOneRankAndARoutingOutliveASleep) {
  run_rewiring([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const ExpertStep step = ExpertStep::small();
    const ExpertTrial experts(rank, manager, comm, step);
    const Trial trial(rank, manager, {few});
    Communicator other(manager);
    experts.dispatch(comm);
    if (rank.is_last()) other.refuse("a bad request", rank.stream());
    manager.suspend();
    manager.resume();
    experts.combine(comm);
    comm.synchronize(rank.stream());
    EXPECT_TRUE(experts.verify_combine());
    rank.barrier();
    EXPECT_TRUE(fails([&] { (void)trial.run(other); }, ErrorCode::mismatch, {"refused"}));
  });
}

TEST_P(Trio, ARankThatCannotWakeKeepsAllAsleepUntilItCan) {
  run_rewiring([](const Rank& rank) {
    Flaw flaw = Flaw::none;
    auto manager = flawed_manager(rank, flaw);
    for (int segment = 1; segment < 3; ++segment) manager.reserve(1 << 20);
    Communicator comm(manager);
    const Trial kept(rank, manager, {many});
    const Trial outside(rank, manager, {few}, ordinary);
    const Replay replay(rank, comm, outside, few);
    Region dropped = manager.allocate(1 << 20, rank.stream());
    manager.suspend();
    dropped.reset();
    flaw = Flaw::backing;
    int attempts = 0;
    for (;; ++attempts) {
      if (rank.is_last()) backings_left = attempts;
      const std::optional<Error> error = error_from([&] { manager.resume(); });
      if (!error) break;
      ASSERT_EQ(error->code(), ErrorCode::out_of_memory) << error->what();
      EXPECT_EQ(error->rank(), 2) << error->what();
      EXPECT_TRUE(fails([&] { (void)replay.run(); }, ErrorCode::invalid_state, {"asleep"}));
    }
    EXPECT_GE(attempts, 4);  // Three segments and the scratch.
    EXPECT_TRUE(kept.run(comm));
    EXPECT_TRUE(replay.run());
    manager.suspend();  // It ends asleep.
  });
}

TEST_P(Trio, RanksOfOneProcessLeaveAFailedResumeOnceNoneIsChangingAMapping) {
  run_rewiring([](const Rank& rank) {
    if (rank.are_processes()) GTEST_SKIP() << "each process has its own mappings";
    if (rank.world().mapping == Mapping::pinned) GTEST_SKIP() << "its scratch stays";
    Flaw flaw = Flaw::none;
    auto manager = flawed_manager(rank, flaw);
    Communicator comm(manager);
    const auto expect_joint_exit = [&](auto& sleeper) {
      sleeper.suspend();
      flaw = Flaw::slow_backing;
      if (rank.is_last()) backings_left = slowly_stubbed = 0;
      EXPECT_TRUE(fails([&] { sleeper.resume(); }, ErrorCode::out_of_memory, {"rank 2"}));
      EXPECT_EQ(slowly_stubbed, rank.world().spans_nodes() ? 2 : 1);  // With that of its links.
      flaw = Flaw::none;
      sleeper.resume();
    };
    expect_joint_exit(comm);
    expect_joint_exit(manager);
  });
}

TEST_P(Trio, ASubGroupThatCannotWakeNamesTheWorldRank) {
  run_rewiring([](const Rank& rank) {
    if (rank.world().mapping == Mapping::pinned) GTEST_SKIP() << "its scratch stays";
    Flaw flaw = Flaw::none;
    auto manager = flawed_manager(rank, flaw);
    if (auto pair = Communicator(manager).split(rank.index() == 0 ? -1 : 0)) {
      pair->suspend();
      flaw = Flaw::backing;
      if (rank.is_last()) backings_left = 0;
      const std::optional<Error> error = error_from([&] { pair->resume(); });
      ASSERT_TRUE(error);
      EXPECT_EQ(error->code(), ErrorCode::out_of_memory) << error->what();
      EXPECT_EQ(error->rank(), 2) << error->what();
      EXPECT_EQ(error->group_rank(), 1) << error->what();
    }
    rank.barrier();
  });
}

TEST_P(Trio, ACommunicatorSleepsAloneAndOneThatARankDestroysAsleepEnds) {
  run_rewiring([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    std::optional<Communicator> other(manager);
    const Trial trial(rank, manager, {many});
    const std::size_t awake = manager.usage().overhead;
    other->suspend();
    if (rank.world().mapping != Mapping::pinned) {
      EXPECT_LT(manager.usage().overhead, awake);
    }
    EXPECT_TRUE(fails([&] { trial.enqueue(*other); }, ErrorCode::invalid_state, {"asleep"}));
    EXPECT_TRUE(trial.run(comm));
    other->resume();
    EXPECT_EQ(manager.usage().overhead, awake);
    EXPECT_TRUE(trial.run(*other));

    manager.suspend();
    if (rank.is_last()) other.reset();
    finish_freeing();
    manager.resume();
    if (other) {
      EXPECT_TRUE(fails([&] { trial.enqueue(*other); }, ErrorCode::peer_lost, {"rank 2"}));
    }
    EXPECT_TRUE(trial.run(comm));
  });
}

TEST_P(Pair, TheMappingNcclRefusesToSleepOrRecoverAndGoesOn) {
  if (GetParam().mapping != Mapping::nccl) GTEST_SKIP() << "it is about that mapping";
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    EXPECT_TRUE(fails([&] { manager.suspend(); }, ErrorCode::unsupported, {"MAPPING=ipc"}));
    EXPECT_TRUE(fails([&] { manager.recover(rank.bootstrap()); }, ErrorCode::unsupported));
    EXPECT_TRUE(Trial(rank, manager, {many}).run(comm));
  });
}

/// Of the files that hold shared memory, how many are mapped.
std::size_t shared_mappings() {
  std::ifstream maps("/proc/self/maps");
  std::size_t count = 0;
  for (std::string line; std::getline(maps, line);)
    count += line.find("memfd:userbuffers") != std::string::npos ? 1 : 0;
  return count;
}

TEST_P(Pair, SleepGivesTheSharedMemoryBackAndManySleepsLeakNothing) {
  if (GetParam().spans_nodes()) GTEST_SKIP() << "UCX closes its descriptors late";
  run_rewiring([](const Rank& rank) {
    const auto counted = [&](auto count) {
      std::size_t result = 0;
      for (int turn = 0; turn <= rank.size(); ++turn) {  // Counting takes a descriptor.
        rank.barrier();
        if (turn == rank.index()) result = count();
      }
      return result;
    };
    finish_freeing();
    const std::size_t before = counted(shared_mappings);
    auto manager = rank.manager();
    Communicator comm(manager);
    const Trial trial(rank, manager, {many});
    const Replay replay(rank, comm, trial, many);
    const std::size_t descriptors = counted(open_descriptors);
    const std::size_t mappings = counted(shared_mappings);
    for (int round = 0; round < 10; ++round) {
      manager.suspend();
      if (rank.world().mapping != Mapping::pinned) {
        EXPECT_LE(counted(shared_mappings), before);
      }
      manager.resume();
      EXPECT_TRUE(replay.run());
    }
    EXPECT_LE(counted(open_descriptors), descriptors);
    EXPECT_LE(counted(shared_mappings), mappings);
  });
}

}  // namespace
}  // namespace ub::test
