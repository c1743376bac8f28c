#include <atomic>
#include <thread>

#include "manager/access.hpp"
#include "support/prepared.hpp"
#include "support/worlds.hpp"

namespace ub::test {
namespace {

/// Whether the whole heap can be had in one piece.
bool is_all_free(UserBuffersManager& manager, Stream stream) {
  return static_cast<bool>(
      manager.allocate(manager.usage().capacity, stream, {.when_full = WhenFull::empty}));
}

TEST_P(GpuPeers, GraphsOfOneAndThreeCallsMixWithEagerCalls) {
  run([](const Rank& rank) {
    auto manager = rank.manager(16 << 20);
    Communicator comm(manager);
    std::vector<Trial> trials;
    for (const std::size_t count : {few, std::size_t{7}, many, 9 * few, many / 2}) {
      trials.emplace_back(rank, manager, Message{count}, Placing::mixed(rank, trials.size()));
    }
    const gpu::Graph one = gpu::capture(rank.stream(), [&] { trials[0].enqueue(comm); });
    const gpu::Graph three = gpu::capture(rank.stream(), [&] {
      for (const int i : {1, 2, 3}) trials[i].enqueue(comm);
    });
    for (std::size_t round = 0; round < 12; ++round) {
      for (Trial& trial : trials) trial.load(round);
      rank.barrier();
      if (std::cmp_equal(round % rank.size(), rank.index())) rank.delay(3ms);
      if (round % 2 == 0) trials[4].enqueue(comm);
      three(rank.stream());
      if (round % 2 == 1) trials[4].enqueue(comm);
      // One rank's replay meets another's eager call.
      rank.is_last() ? trials[0].enqueue(comm) : one(rank.stream());
      comm.synchronize(rank.stream());
      for (const Trial& trial : trials) EXPECT_TRUE(trial.verify());
    }
  });
}

TEST_P(GpuPeers, CallsWithinOneCaptureKeepTheirOrderAcrossItsStreams) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const Trial x(rank, manager, {many, DataType::f32, ReduceOp::sum, 1});
    const Trial y(rank, manager, {many, DataType::f32, ReduceOp::sum, 2});
    const gpu::Graph graph = gpu::capture(rank.stream(), [&] {
      gpu::follow(rank.stream(1), rank.stream(0));
      if (rank.is_last()) rank.delay(30ms, 0);
      x.enqueue(comm, 0);
      y.enqueue(comm, 1);
      gpu::follow(rank.stream(0), rank.stream(1));
    });
    rank.barrier();
    graph(rank.stream());
    comm.synchronize(rank.stream());
    EXPECT_TRUE(x.verify());
    EXPECT_TRUE(y.verify());
  });
}

TEST_P(GpuPeers, AChangedTimeOutReachesACapturedGraph) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager, {.timeout = 1h});
    const Trial trial(rank, manager, {few});
    const gpu::Graph graph = gpu::capture(rank.stream(), [&] { trial.enqueue(comm); });
    comm.set_timeout(200ms);
    rank.barrier();
    if (!rank.is_last()) {
      graph(rank.stream());
      EXPECT_TRUE(fails([&] { comm.synchronize(rank.stream()); }, ErrorCode::timeout,
                        {last_rank(rank), "waited 200 ms"}));
    }
    rank.barrier();
  });
}

TEST_P(GpuPeers, TwoGraphsThatAreReplayedAtOnceAreAnErrorOnEveryRank) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager, {.max_blocks = 4});
    const Trial x(rank, manager, {many, DataType::f32, ReduceOp::sum, 1});
    const Trial y(rank, manager, {many, DataType::f32, ReduceOp::sum, 2});
    const gpu::Graph first = gpu::capture(rank.stream(0), [&] { x.enqueue(comm, 0); });
    const gpu::Graph second = gpu::capture(rank.stream(1), [&] { y.enqueue(comm, 1); });
    rank.barrier();
    if (rank.index() == 0) {  // Neither can end, since the peers wait here.
      first(rank.stream(0));
      second(rank.stream(1));
      gpu::synchronize(rank.stream(1));
      EXPECT_TRUE(x.output_is_nan());
      EXPECT_TRUE(y.output_is_nan());
    }
    rank.barrier();
    EXPECT_TRUE(fails([&] { (void)x.run(comm); }, ErrorCode::invalid_state, {"overlap on rank 0"}));
  });
}

/// The last rank is late for each call.
gpu::Graph capture_late_calls(const Rank& rank, Communicator& comm, std::span<Trial> trials) {
  return gpu::capture(rank.stream(), [&] {
    for (Trial& trial : trials) {
      if (rank.is_last()) rank.delay(5ms);
      trial.enqueue(comm);
    }
  });
}

TEST_P(GpuPeers, OrderedReplaysAndEagerCallsRunInTheOrderOfTheirLaunches) {
  run([](const Rank& rank) {
    auto manager = rank.manager(16 << 20);
    Communicator comm(manager, {.max_blocks = 4});
    comm.order_replays();
    std::vector<Trial> trials;  // Their sizes differ, so calls out of order are a mismatch.
    for (const std::size_t count : {few, 2 * few, many, 3 * few, many / 2})
      trials.emplace_back(rank, manager, Message{count});
    gpu::Graph pair;
    gpu::Graph single;
    for (std::size_t round = 0; round < 3; ++round) {
      for (Trial& trial : trials) trial.load(round);
      rank.barrier();
      if (rank.is_last()) rank.delay(100ms, 1);
      trials[0].enqueue(comm, 1);
      if (round == 0) {  // The eager call before these is still to run.
        pair = capture_late_calls(rank, comm, std::span(trials).subspan(1, 2));
        single = capture_late_calls(rank, comm, std::span(trials).subspan(3, 1));
      }
      pair(rank.stream(0));
      single(rank.stream(1));
      trials[4].enqueue(comm, 0);
      for (const int stream : {0, 1}) comm.synchronize(rank.stream(stream));
      for (const Trial& trial : trials) EXPECT_TRUE(trial.verify());
    }
  });
}

TEST_P(GpuPeers, WhatACaptureAllocatedOrReducedIsNotReusedUntilItsGraphIsGone) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const Stream stream = rank.stream();
    constexpr std::size_t bytes = 2 << 20;
    Region older = manager.allocate(bytes, stream);
    gpu::Graph graph = gpu::capture(stream, [&] {
      const Region inner = manager.allocate(bytes, stream);
      gpu::fill(inner.data(), 1, bytes, stream);
      comm.all_reduce(inner.data(), older.data(), bytes / 4, DataType::i32, stream);
    });
    older.reset();
    EXPECT_EQ(manager.usage().in_use, 0U);
    EXPECT_TRUE(fails([&] { (void)manager.allocate(3 * bytes, stream); }, ErrorCode::out_of_memory,
                      {"4194304 held by graphs"}));

    const Bytes contents(2 * bytes, std::byte{7});
    Region x = manager.allocate(contents.size(), stream);
    rank.upload(x.data(), contents);
    rank.barrier();
    for (int replay = 0; replay < 100; ++replay) graph(stream);
    comm.synchronize(stream);
    EXPECT_TRUE(same_bytes(rank.download(x.data(), x.size()), contents));
    x.reset();
    rank.barrier();
    graph = nullptr;
    EXPECT_TRUE(eventually([&] { return is_all_free(manager, stream); }));
  });
}

TEST_P(GpuPeers, AFullHeapOrADropLeavesACaptureValid) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const Stream stream = rank.stream();
    {
      Region garbage = manager.allocate(1 << 20, stream);
      Region others = manager.allocate(1 << 20, rank.stream(1));
      const Trial trial(rank, manager, {few});
      const gpu::Graph graph = gpu::capture(stream, [&] {
        garbage.reset();
        others.reset();
        EXPECT_TRUE(fails([&] { (void)manager.allocate(7 << 20, stream); },
                          ErrorCode::out_of_memory, {"7340032 bytes asked"}));
        EXPECT_TRUE(fails([&] { comm.synchronize(stream); }, ErrorCode::invalid_argument));
        trial.enqueue(comm);
      });
      rank.barrier();
      graph(stream);
      comm.synchronize(stream);
      EXPECT_TRUE(trial.verify());
    }
    EXPECT_TRUE(eventually([&] { return is_all_free(manager, stream); }));
  });
}

TEST_P(GpuPeers, MemoryFromCudasOwnPoolWorksEagerAndCaptured) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const Stream stream = rank.stream();
    const Message message{many};
    Trial trial(rank, manager, message);
    const auto work = [&] {
      void* pooled = gpu::allocate_async(message.bytes(), stream);
      gpu::copy(pooled, trial.input(), message.bytes(), stream);
      comm.all_reduce(pooled, trial.output(), many, message.type, stream);
      gpu::free_async(pooled, stream);
    };
    work();
    comm.synchronize(stream);
    EXPECT_TRUE(trial.verify());
    trial.load(1);
    const gpu::Graph graph = gpu::capture(stream, work);
    rank.barrier();
    graph(stream);
    comm.synchronize(stream);
    EXPECT_TRUE(trial.verify());
  });
}

TEST_P(GpuPeers, AGraphOutlivesItsCommunicatorAndItsManager) {
  run([](const Rank& rank) {
    auto manager = std::make_unique<UserBuffersManager>(rank.manager());
    auto comm = std::make_unique<Communicator>(*manager);
    const Trial trial(rank, *manager, {many});
    const gpu::Graph graph = gpu::capture(rank.stream(), [&] { trial.enqueue(*comm); });
    comm.reset();
    manager.reset();
    std::this_thread::sleep_for(50ms);
    rank.barrier();
    graph(rank.stream());
    EXPECT_TRUE(trial.verify());
  });
}

TEST_P(GpuPeers, AGraphKeepsItsCommunicatorsShareOfTheGpu) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    std::this_thread::sleep_for(50ms);  // Earlier tests' graphs give back their shares.
    const auto widest_grid = [](const Communicator& comm, const Trial& trial) {
      return prepared_sum(comm, trial, 1 << 19, {}, DataType::f64).plan.grid;
    };
    const Trial trial(rank, manager, {1 << 19, DataType::f64}, {.in_place = true});
    auto comm = std::make_unique<Communicator>(manager);
    const int beside_it = widest_grid(Communicator(manager, {.max_blocks = 256}), trial);
    const gpu::Graph graph = gpu::capture(rank.stream(), [&] { trial.enqueue(*comm); });
    comm.reset();
    EXPECT_EQ(widest_grid(Communicator(manager, {.max_blocks = 256}), trial), beside_it);
  });
}

TEST_P(GpuPeers, ReplaysAfterAFailureSendNothingAndGiveNanAndTheCallbackTells) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    std::atomic<bool> told = false;
    Communicator comm(manager, {.on_error = [&](const Error& /*error*/) { told = true; }});
    const Trial bad(rank, manager, {rank.is_last() ? 5U : 4U});
    const Trial small(rank, manager, {few});
    const Trial large(rank, manager, {many});
    const gpu::Graph graph = gpu::capture(rank.stream(), [&] {
      for (const Trial* trial : {&bad, &small, &large}) trial->enqueue(comm);
    });
    rank.barrier();
    graph(rank.stream());
    graph(rank.stream());
    EXPECT_TRUE(eventually([&] { return told.load(); }));
    for (const Trial* trial : {&bad, &small, &large}) EXPECT_TRUE(trial->output_is_nan());
    EXPECT_TRUE(fails([&] { comm.check(); }, ErrorCode::mismatch, {"call 1"}));
  });
}

TEST_P(GpuPeers, AReplayAfterAnAbortNeverPairsWithTheSkippedCall) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const Trial trial(rank, manager, {few});
    const gpu::Graph graph = gpu::capture(rank.stream(), [&] { trial.enqueue(comm); });
    rank.barrier();  // An abort would refuse a call that is still being captured.
    if (rank.is_last()) comm.abort("skipping a step");
    rank.barrier();
    graph(rank.stream());
    EXPECT_TRUE(trial.output_is_nan());
    EXPECT_TRUE(fails([&] { comm.check(); }, ErrorCode::aborted, {"skipping a step"}));
  });
}

}  // namespace
}  // namespace ub::test
