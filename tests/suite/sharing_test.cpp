#include <cstring>
#include <thread>

#include "support/ring.hpp"
#include "support/worlds.hpp"

namespace ub::test {
namespace {

/// Values that go round a ring of ranks through a shared region.
class Ring {
 public:
  Ring(const Rank& rank, UserBuffersManager& manager, int blocks = 3, int threads = 40)
      : rank_(rank), blocks_(rank.on_gpu() ? blocks : 1), threads_(rank.on_gpu() ? threads : 1) {
    const std::size_t skipped = std::size_t{4} * rank.index();
    region = manager.allocate(skipped + values_from(0, 0).size(), rank.stream());
    data = static_cast<std::byte*>(region.data()) + skipped;
    rank.upload(data, values_from(rank.index(), 0));
    shared = manager.share(data);
  }

  void pass(int rounds) {
    rounds_ += rounds;
    if (rank_.on_gpu()) {
      gpu::pass_round_the_ring(shared.peers(), rounds, blocks_, threads_, rank_.stream());
    } else {
      pass_round_the_ring(shared.peers(), rounds, 0);
    }
  }

  [[nodiscard]] testing::AssertionResult verify() const {
    shared.synchronize(rank_.stream());
    const int origin = (rank_.index() + rounds_ * (rank_.size() - 1)) % rank_.size();
    const Bytes expected = values_from(origin, rounds_);
    return same_bytes(rank_.download(data, expected.size()), expected);
  }

  Region region;
  std::byte* data;
  SharedRegion shared;

 private:
  [[nodiscard]] Bytes values_from(int origin, int rounds) const {
    Bytes bytes(sizeof(int) * blocks_ * threads_);
    for (int i = 0; i < blocks_ * threads_; ++i) {
      const int value = origin * 1'000'000 + i * 1000 + rounds;
      std::memcpy(&bytes[i * sizeof value], &value, sizeof value);
    }
    return bytes;
  }

  const Rank& rank_;
  int blocks_;
  int threads_;
  int rounds_ = 0;
};

TEST_P(Pair, ASharedRegionOutlivesASleepAndARecoveryThatReplacesNoRank) {
  if (!GetParam().maps_all_heaps()) GTEST_SKIP() << "it needs a pointer to every heap";
  run_rewiring([](const Rank& rank) {
    auto manager = rank.manager();
    Ring ring(rank, manager);
    ring.pass(3);
    manager.suspend();
    manager.resume();
    ring.pass(2);
    EXPECT_TRUE(ring.verify());
    rank.barrier();
    manager.recover(rank.bootstrap());
    ring.pass(3);
    EXPECT_TRUE(ring.verify());
  });
}

TEST_P(AnyWorld, TheUsersOwnKernelReachesEveryPeerAndMeetsThemAtBarriers) {
  run_on_mapped_heaps([](const Rank& rank) {
    auto manager = rank.manager(rank.index() % 2 == 0 ? 1 << 20 : 0);
    manager.reserve(1 << 20);
    for (const int threads : {1, 40}) {
      Ring ring(rank, manager, 3, threads);
      EXPECT_EQ(ring.shared.peers().data[rank.index()], ring.data);
      EXPECT_EQ(ring.shared.peers().size[rank.size() - 1], ring.shared.peers().size[0]);
      if (rank.is_last()) rank.delay(5ms);
      ring.pass(20);
      ring.pass(1);
      EXPECT_TRUE(ring.verify());
      manager.unshare(ring.shared, rank.stream());
    }
  });
}

TEST_P(Peers, ACommunicatorsBarrierPublishesStoresIntoPeersRegions) {
  run_on_mapped_heaps([](const Rank& rank) {
    constexpr std::size_t bytes = 1 << 16;
    auto manager = rank.manager();
    Communicator comm(manager);
    const Region region = manager.allocate(bytes, rank.stream());
    const SharedRegion shared = manager.share(region.data());
    void* next = shared.peers().data[(rank.index() + 1) % rank.size()];
    const auto source = rank.ordinary(bytes);
    for (int round = 1; round <= 20; ++round) {
      const Bytes values(bytes, static_cast<std::byte>(round));
      rank.upload(rank.on_gpu() ? source.get() : next, values);
      if (rank.on_gpu()) gpu::copy_with_dependent_launch(next, source.get(), bytes, rank.stream());
      comm.barrier(rank.stream());
      EXPECT_TRUE(same_bytes(rank.download(region.data(), bytes), values));
      comm.barrier(rank.stream());
    }
    manager.unshare(shared, rank.stream());
  });
}

TEST_P(Peers, ASharedRegionIsNotReusedBeforeUnshareEvenIfDropped) {
  run_on_mapped_heaps([](const Rank& rank) {
    auto manager = rank.manager(4096);
    const std::size_t overhead = manager.usage().overhead;
    Ring ring(rank, manager);
    EXPECT_GT(manager.usage().overhead, overhead);
    ring.region.reset();
    EXPECT_FALSE(manager.allocate(4096, rank.stream(), {.when_full = WhenFull::empty}));
    EXPECT_EQ(manager.usage().graph_held, 0U);
    ring.pass(2);
    EXPECT_TRUE(ring.verify());
    manager.unshare(ring.shared, rank.stream());
    EXPECT_TRUE(manager.allocate(4096, rank.stream()));
    EXPECT_EQ(manager.usage().overhead, overhead);
    EXPECT_TRUE(fails([&] { (void)ring.shared.peers(); }, ErrorCode::invalid_state, {"unshared"}));
  });
}

TEST_P(Peers, OneRanksMistakeInSharingIsAnErrorOnAllAndChangesNothing) {
  run_on_mapped_heaps([](const Rank& rank) {
    auto manager = rank.manager(4096);
    {
      const Region region = manager.allocate(4096, rank.stream());
      EXPECT_TRUE(fails([&] { (void)manager.share(rank.is_last() ? &rank : region.data()); },
                        ErrorCode::invalid_argument, {last_rank(rank), "no live region"}));
    }
    EXPECT_TRUE(manager.allocate(4096, rank.stream()));

    Ring first(rank, manager);
    const Ring second(rank, manager);
    const auto unshare = [&](const SharedRegion& odd) {
      return [&] { manager.unshare(rank.is_last() ? odd : first.shared, rank.stream()); };
    };
    EXPECT_TRUE(fails(unshare(second.shared), ErrorCode::mismatch, {"different"}));
    EXPECT_TRUE(fails(unshare({}), ErrorCode::invalid_argument, {last_rank(rank), "empty"}));
    first.pass(1);
    EXPECT_TRUE(first.verify());
    manager.unshare(first.shared, rank.stream());
  });
}

TEST_P(Peers, ABarrierHasADeadlineAndEveryRankLearnsWhoWasLate) {
  if (GetParam().mapping == Mapping::nccl) GTEST_SKIP() << "NCCL may not start in so short a time";
  run_on_mapped_heaps([](const Rank& rank) {
    ManagerOptions options = rank.options();
    if (rank.index() == 0) options.timeout = 2s;
    UserBuffersManager manager(rank.bootstrap(), options);
    const Communicator comm(manager);
    Ring ring(rank, manager);
    if (rank.is_last()) rank.barrier();
    ring.pass(1);
    EXPECT_TRUE(
        fails([&] { (void)ring.verify(); }, ErrorCode::timeout, {last_rank(rank) + " timed out"}));
    const std::string cause = "barrier, " + last_rank(rank) + " timed out";
    EXPECT_TRUE(fails([&] { (void)manager.allocate(1); }, ErrorCode::invalid_state, {cause}));
    EXPECT_TRUE(fails([&] { comm.check(); }, ErrorCode::timeout, {cause}));
    if (!rank.is_last()) rank.barrier();
  });
}

TEST_P(Peers, ABarrierEndsWhenAPeerLeavesOrAborts) {
  run_on_mapped_heaps([](const Rank& rank) {
    for (const bool leaves : {false, true}) {
      auto manager = rank.manager();
      Communicator comm(manager);
      Ring ring(rank, manager);
      rank.barrier();
      if (rank.is_last() && leaves) return;
      if (rank.is_last()) {
        comm.abort("enough");
      } else {
        ring.pass(1);
        EXPECT_TRUE(fails([&] { (void)ring.verify(); },
                          leaves ? ErrorCode::peer_lost : ErrorCode::aborted,
                          {last_rank(rank) + (leaves ? " has died or left" : " aborted: enough")}));
      }
      if (!leaves) rank.barrier();
    }
  });
}

TEST_P(GpuPeers, BarriersWorkInGraphsAndRefuseTooLargeAGrid) {
  run_on_mapped_heaps([](const Rank& rank) {
    auto manager = rank.manager();
    Ring ring(rank, manager);
    const gpu::Graph graph = gpu::capture(rank.stream(), [&] { ring.pass(3); });
    rank.barrier();
    graph(rank.stream());
    ring.pass(1);
    EXPECT_TRUE(ring.verify());

    Ring wide(rank, manager, ub::Peers::max_blocks + 1, 1);
    wide.pass(1);
    EXPECT_TRUE(fails([&] { (void)wide.verify(); }, ErrorCode::invalid_argument, {"256 blocks"}));
  });
}

}  // namespace
}  // namespace ub::test
