#include <thread>

#include "support/worlds.hpp"

namespace ub::test {
namespace {

TEST_P(GpuPeers, CallsOnDifferentStreamsKeepTheirOrderWhicheverIsDelayed) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    for (const std::size_t count : {few, many}) {
      // Alike in all but their data, so that no agreement check can tell them apart.
      const Trial x(rank, manager, {count, DataType::f32, ReduceOp::sum, 1});
      const Trial y(rank, manager, {count, DataType::f32, ReduceOp::sum, 2});
      rank.delay(30ms, rank.index() % 2);
      x.enqueue(comm, 0);
      y.enqueue(comm, 1);
      comm.synchronize(rank.stream(1));
      EXPECT_TRUE(x.verify());
      EXPECT_TRUE(y.verify());
    }
  });
}

TEST_P(GpuPeers, CallsAndDropsOnlyEnqueue) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const Trial trial(rank, manager, {many}, Placing::mixed(rank, 1));
    rank.barrier();
    if (rank.is_last()) rank.barrier();
    trial.enqueue(comm);
    manager.allocate(1024, rank.stream()).reset();
    if (!rank.is_last()) {
      EXPECT_FALSE(gpu::is_idle(rank.stream()));
      rank.barrier();
    }
    comm.synchronize(rank.stream());
    EXPECT_TRUE(trial.verify());
  });
}

TEST_P(GpuPeers, DroppedMemoryReachesAnotherStreamOnlyAfterTheWorkBeforeTheDrop) {
  run([](const Rank& rank) {
    constexpr std::size_t bytes = 1 << 20;
    auto manager = rank.manager(bytes);
    const auto copy = rank.ordinary(bytes);
    Region first = manager.allocate(bytes, rank.stream(1));
    gpu::fill(first.data(), 1, bytes, rank.stream(1));
    rank.delay(50ms, 1);
    gpu::copy(copy.get(), first.data(), bytes, rank.stream(1));
    std::thread([&] { first.reset(); }).join();

    const Region second = manager.allocate(bytes, rank.stream(0));
    gpu::fill(second.data(), 2, bytes, rank.stream(0));
    gpu::synchronize(rank.stream(1));
    EXPECT_TRUE(same_bytes(rank.download(copy.get(), bytes), Bytes(bytes, std::byte{1})));
    EXPECT_TRUE(same_bytes(rank.download(second.data(), bytes), Bytes(bytes, std::byte{2})));
  });
}

TEST_P(GpuPeers, ACollectiveOnAnotherStreamKeepsADroppedRegionFromReuse) {
  run([](const Rank& rank) {
    const Message message{1 << 18};
    auto manager = rank.manager(message.bytes());
    Communicator comm(manager);
    const auto output = rank.ordinary(message.bytes());
    Region input = manager.allocate(message.bytes(), rank.stream(0));
    rank.upload(input.data(), message.input(rank.index()));
    rank.delay(50ms, 1);
    comm.all_reduce(input.data(), output.get(), message.count, message.type, rank.stream(1));
    input.reset();
    rank.barrier();  // Every rank's call is queued before any stream is made to wait for it.

    const Region next = manager.allocate(message.bytes(), rank.stream(0));
    gpu::fill(next.data(), 0xff, next.size(), rank.stream(0));
    comm.synchronize(rank.stream(1));
    EXPECT_TRUE(
        same_bytes(rank.download(output.get(), message.bytes()), message.expected(rank.layout())));
  });
}

TEST_P(GpuPeers, KernelsThatStartEarlyByDependentLaunchSeeOnlyFinishedData) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const Stream stream = rank.stream();
    for (const std::size_t count : {few, many}) {
      const Message message{count};
      const std::size_t bytes = message.bytes();
      const Trial trial(rank, manager, message);
      const auto source = rank.ordinary(bytes);
      const auto seen = rank.ordinary(bytes);
      rank.upload(source.get(), message.input(rank.index()));
      const Bytes nan(bytes, std::byte{0xff});
      const auto chain = [&] {
        gpu::copy_with_dependent_launch(trial.input(), source.get(), bytes, stream);
        trial.enqueue(comm);
        gpu::copy_with_dependent_launch(seen.get(), trial.output(), bytes, stream);
      };
      const gpu::Graph graph = gpu::capture(stream, chain);
      for (int round = 0; round < 10; ++round) {
        for (void* buffer :
             {seen.get(), static_cast<void*>(trial.input()), static_cast<void*>(trial.output())}) {
          rank.upload(buffer, nan);
        }
        rank.barrier();
        if (round % rank.size() == rank.index()) rank.delay(2ms);
        round % 2 == 0 ? chain() : graph(stream);
        comm.synchronize(stream);
        EXPECT_TRUE(same_bytes(rank.download(seen.get(), bytes), message.expected(rank.layout())));
      }
    }
  });
}

}  // namespace
}  // namespace ub::test
