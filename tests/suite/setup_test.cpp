#include <algorithm>
#include <atomic>
#include <thread>

#include "config.hpp"
#include "manager/access.hpp"
#include "manager/manager_core.hpp"
#include "support/worlds.hpp"

namespace ub::test {
namespace {

using detail::FileDescriptor;
using detail::Memory;
using detail::MemoryPointer;
using detail::WordAccess;

enum class Flaw {
  none,
  create,
  share,
  map,
  pin,
  private_mapping,
  no_path,
  late_clearing,
  stuck,
  dead
};

/// While this is set, a driver with the flaw `stuck` does not return from a write.
std::atomic<bool> is_stuck = false;

/// The real driver, with one flaw that a test can switch on and off.
class FlawedDriver final : public detail::MemoryDriver {
 public:
  FlawedDriver(std::shared_ptr<MemoryDriver> real, const Flaw& flaw)
      : real_(std::move(real)), flaw_(flaw) {}

  MemoryPointer create_shared(std::size_t bytes) override {
    fail_if(Flaw::create);
    return real_->create_shared(bytes);
  }
  FileDescriptor export_shared(const Memory& memory) override {
    fail_if(Flaw::share);
    return real_->export_shared(memory);
  }
  MemoryPointer import_shared(const FileDescriptor& descriptor, std::size_t bytes) override {
    fail_to_map();
    if (flaw_ == Flaw::private_mapping) return real_->create_shared(bytes);
    return real_->import_shared(descriptor, bytes);
  }
  // Threads neither export nor import, so each of those flaws shows here.
  void adopt_shared(const Memory& memory) override {
    fail_if(Flaw::share);
    fail_to_map();
    are_threads_ = true;
    real_->adopt_shared(memory);
  }
  void store_words(std::span<const WordAccess> words) override {
    if (flaw_ != Flaw::private_mapping || !are_threads_) real_->store_words(words);
  }
  void fill(void* destination, std::uint32_t pattern, std::size_t bytes) override {
    if (flaw_ == Flaw::late_clearing) std::this_thread::sleep_for(200ms);
    real_->fill(destination, pattern, bytes);
  }
  void write(void* destination, std::span<const std::byte> source) override {
    if (flaw_ == Flaw::late_clearing) std::this_thread::sleep_for(200ms);
    if (flaw_ == Flaw::stuck) is_stuck.wait(true);
    fail_if(Flaw::dead);
    real_->write(destination, source);
  }

  MemoryPointer create_private(std::size_t bytes) override { return real_->create_private(bytes); }
  MemoryPointer create_mailbox() override { return real_->create_mailbox(); }
  MemoryPointer create_pinned(std::size_t bytes) override {
    fail_if(Flaw::pin);
    return real_->create_pinned(bytes);
  }
  void on_device(const std::function<void()>& work) override { real_->on_device(work); }
  void load_words(std::span<WordAccess> words) override {
    fail_if(Flaw::dead);
    real_->load_words(words);
  }
  void check_reachable(const void* pointer, std::size_t bytes, Stream stream,
                       std::string_view name) override {
    real_->check_reachable(pointer, bytes, stream, name);
  }

 private:
  void fail_if(Flaw flaw) const {
    if (flaw_ == flaw) throw Error(ErrorCode::out_of_memory, "a planted failure");
  }

  void fail_to_map() const {
    fail_if(Flaw::map);
    // What check_cuda makes of the driver's refusal.
    if (flaw_ == Flaw::no_path) throw Error(ErrorCode::system, "invalid device ordinal");
  }

  std::shared_ptr<MemoryDriver> real_;
  const Flaw& flaw_;
  bool are_threads_ = false;
};

/// The last rank has the flaw.
UserBuffersManager flawed_manager(const Rank& rank, const Flaw& flaw,
                                  Network network = Network::automatic) {
  ManagerOptions options = rank.options();
  options.network = network;
  options.log = LogLevel::off;
  detail::Machine machine;
  if (rank.is_last()) {
    machine.open = [&](const detail::Placement& placement) {
      detail::Driver driver = detail::Machine().open(placement);
      driver.memory = std::make_shared<FlawedDriver>(driver.memory, flaw);
      return driver;
    };
  }
  return detail::Access::wrap<UserBuffersManager>(
      std::make_shared<detail::ManagerCore>(rank.bootstrap(), options, machine));
}

/// Those that the last rank can have in mapping memory.
std::vector<Flaw> flaws_of_mapping(const Rank& rank) {
  const Layout& layout = rank.layout();
  if (std::ranges::count(layout, layout.back()) == 1) return {Flaw::create};
  return {Flaw::create, Flaw::share, Flaw::map};
}

void expect_working(const Rank& rank, UserBuffersManager& manager) {
  Communicator comm(manager);
  EXPECT_TRUE(Trial(rank, manager, {few}).run(comm));
  EXPECT_TRUE(Trial(rank, manager, {many}).run(comm));
}

// Any call of CUDA can wait for a running kernel, as when another thread is freeing memory.
TEST_P(Pair, NewsOfPeersArrivesWhileTheDriverIsStuckBehindAWaitingKernel) {
  run([](const Rank& rank) {
    static constexpr Flaw flaw = Flaw::stuck;
    auto manager = flawed_manager(rank, flaw);
    Communicator first(manager, {.timeout = 100ms});
    Communicator second(manager, {.timeout = 10s});
    if (rank.is_last()) is_stuck = true;
    rank.barrier();
    const auto meet = [&](Communicator& comm) {
      comm.barrier(rank.stream());
      comm.synchronize(rank.stream());
    };
    if (rank.is_last()) {  // It hears of the time-out, and then of what that means for this call.
      EXPECT_TRUE(fails([&] { meet(second); }, ErrorCode::timeout, {"rank 0 aborted"}));
      is_stuck = false;
      is_stuck.notify_all();
    } else {
      EXPECT_TRUE(fails([&] { meet(first); }, ErrorCode::timeout));
    }
    rank.barrier();
  });
}

TEST_P(Pair, ACommunicatorOnAGpuThatHasFailedCanBeDestroyedAndItsPeerIsTold) {
  run([](const Rank& rank) {
    Flaw flaw = Flaw::none;
    auto manager = flawed_manager(rank, flaw);
    std::optional<Communicator> comm(manager);
    rank.barrier();
    flaw = Flaw::dead;
    if (rank.is_last()) {
      comm.reset();
    } else {
      EXPECT_TRUE(eventually([&] { return error_from([&] { comm->check(); }).has_value(); }));
      EXPECT_TRUE(fails([&] { comm->check(); }, ErrorCode::aborted, {"its GPU has failed"}));
    }
    rank.barrier();
  });
}

TEST_P(Peers, AFailureOfOneRankInSetUpReachesAllAndLeaksNothing) {
  if (GetParam().mapping == Mapping::nccl) GTEST_SKIP() << "the flaws are those of ipc";
  run([](const Rank& rank) {
    auto lasting = rank.manager();  // The driver opens what it keeps for good.
    expect_working(rank, lasting);
    rank.barrier();
    const std::size_t descriptors = open_descriptors();
    rank.barrier();
    for (const Flaw flaw : flaws_of_mapping(rank)) {
      EXPECT_TRUE(fails([&] { flawed_manager(rank, flaw); }, ErrorCode::out_of_memory,
                        {last_rank(rank), "a planted failure"}));
    }
    EXPECT_TRUE(eventually([&] { return open_descriptors() <= descriptors; }));
    rank.barrier();
  });
}

TEST_P(Peers, AFailedReserveOrCommunicatorLeavesTheManagerAsItWas) {
  if (GetParam().mapping == Mapping::nccl) GTEST_SKIP() << "the flaws are those of ipc";
  run([](const Rank& rank) {
    Flaw flaw = Flaw::none;
    auto manager = flawed_manager(rank, flaw);
    const Usage before = manager.usage();
    for (const Flaw next : flaws_of_mapping(rank)) {
      flaw = next;
      EXPECT_TRUE(
          fails([&] { manager.reserve(1 << 20); }, ErrorCode::out_of_memory, {last_rank(rank)}));
      EXPECT_TRUE(
          fails([&] { Communicator{manager}; }, ErrorCode::out_of_memory, {last_rank(rank)}));
    }
    if (rank.world().spans_nodes()) {
      flaw = Flaw::pin;
      EXPECT_TRUE(
          fails([&] { Communicator{manager}; }, ErrorCode::out_of_memory, {last_rank(rank)}));
    }
    EXPECT_EQ(manager.usage().capacity, before.capacity);
    EXPECT_EQ(manager.usage().overhead, before.overhead);
    flaw = Flaw::none;
    manager.reserve(4 << 20);
    expect_working(rank, manager);
  });
}

TEST_P(Peers, AHeapThatIsTooLargeOnOneRankFailsEverywhereAndASmallerRetryWorks) {
  run([](const Rank& rank) {
    const Bootstrap bootstrap = rank.bootstrap();
    const ManagerOptions greedy = rank.options(rank.is_last() ? std::size_t{8} << 40 : 1 << 20);
    EXPECT_TRUE(fails([&] { UserBuffersManager(bootstrap, greedy); }, ErrorCode::out_of_memory,
                      {last_rank(rank), "8 TiB"}));
    UserBuffersManager manager(bootstrap, rank.options());
    expect_working(rank, manager);
  });
}

TEST_P(Peers, AMappingThatIsOnlyPrivateIsNoticedAtStartUp) {
  if (GetParam().mapping == Mapping::nccl) GTEST_SKIP() << "the flaw is one of ipc";
  run_on_one_node([](const Rank& rank) {
    EXPECT_TRUE(fails([&] { flawed_manager(rank, Flaw::private_mapping, Network::off); },
                      ErrorCode::unsupported, {last_rank(rank) + "'s stores do not reach"}));
  });
}

TEST_P(Peers, ARankThatCannotMapTheOthersBecomesANodeOfItsOwn) {
  if (GetParam().mapping == Mapping::nccl) GTEST_SKIP() << "the flaw is one of ipc";
  if (UB_WITH_UCX == 0) GTEST_SKIP() << "this build has no UCX";
  const ScopedVariable transport("UCX_TLS", "sm");
  run_on_one_node([](const Rank& rank) {
    const Layout layout = one_node(rank.size() - 1) + 'b';
    const Rank apart({rank.world().backend, rank.size(), layout}, rank.index(),
                     [&] { return rank.bootstrap(); });
    for (const Flaw flaw : {Flaw::no_path, Flaw::private_mapping}) {
      auto manager = flawed_manager(rank, flaw);
      EXPECT_TRUE(contains(manager.describe(), {"network: ucx", "were split",
                                                " | " + std::to_string(rank.size() - 1) + ';'}));
      expect_working(apart, manager);
    }
  });
}

TEST_P(Pair, GpusThatCannotMapEachOtherAreUnsupportedWithTheNetworkOffAndBothAreNamed) {
  if (GetParam().mapping == Mapping::nccl) GTEST_SKIP() << "the flaw is one of ipc";
  run_on_one_node([](const Rank& rank) {
    const auto name = [&](int index) {
      return rank.on_gpu() ? "GPU " + std::to_string(index % gpu::count()) : "the host";
    };
    EXPECT_TRUE(fails([&] { flawed_manager(rank, Flaw::no_path, Network::off); },
                      ErrorCode::unsupported,
                      {"rank 1 failed", ": " + name(1), "the memory of rank 0 on " + name(0),
                       "invalid device ordinal"}));
  });
}

TEST_P(Peers, TheFirstSumIsRightWhenOneRankClearsItsFlagsLate) {
  run([](const Rank& rank) {
    Flaw flaw = Flaw::none;
    auto manager = flawed_manager(rank, flaw);
    const Trial trial(rank, manager, {4});
    flaw = Flaw::late_clearing;
    Communicator comm(manager, {.timeout = 5s});
    EXPECT_TRUE(trial.run(comm));
  });
}

TEST_P(Peers, ABadOrDifferingSettingOnOneRankIsAnErrorOnAll) {
  run([](const Rank& rank) {
    const auto made_with = [&](const std::function<void(ManagerOptions&)>& change) {
      return [&rank, change] {
        ManagerOptions options = rank.options();
        if (rank.is_last()) change(options);
        UserBuffersManager(rank.bootstrap(), options);
      };
    };
    EXPECT_TRUE(fails(made_with([](auto& options) { options.max_blocks = -3; }),
                      ErrorCode::invalid_argument, {last_rank(rank), "max_blocks", "-3"}));
    EXPECT_TRUE(fails(made_with([](auto& options) { options.algorithm = Algorithm::packet; }),
                      ErrorCode::mismatch, {"rank 0 has auto", last_rank(rank) + " has packet"}));
    EXPECT_TRUE(fails(made_with([](auto& options) { options.network = Network::off; }),
                      ErrorCode::mismatch, {"the network", last_rank(rank) + " has off"}));
    EXPECT_TRUE(fails(made_with([](auto& options) { options.mapping = Mapping::ipc; }),
                      ErrorCode::mismatch, {"the mapping", last_rank(rank) + " has ipc"}));

    auto manager = rank.manager();
    const Algorithm forced = rank.is_last() ? Algorithm::two_shot : Algorithm::packet;
    EXPECT_TRUE(fails([&] { Communicator(manager, {.algorithm = forced}); }, ErrorCode::mismatch,
                      {"rank 0 has packet", last_rank(rank) + " has two-shot"}));
    EXPECT_TRUE(fails([&] { Communicator(manager, {.timeout = rank.is_last() ? 0s : 1s}); },
                      ErrorCode::invalid_argument, {last_rank(rank), "timeout"}));
    expect_working(rank, manager);
  });
}

TEST_P(Peers, RanksInDifferentSetUpCallsAreToldSo) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    const auto diverge = [&] {
      if (rank.is_last()) return manager.reserve(1024);
      Communicator{manager};
    };
    EXPECT_TRUE(fails(diverge, ErrorCode::mismatch, {"making a communicator", "reserving"}));
    expect_working(rank, manager);
  });
}

TEST_P(Peers, TheManagerSaysWhatItChoseAndLeavesTheCurrentDeviceAlone) {
  run([](const Rank& rank) {
    if (rank.on_gpu()) gpu::select(0);
    const auto manager = rank.manager();
    EXPECT_EQ(manager.rank(), rank.index());
    EXPECT_EQ(manager.world_size(), rank.size());
    EXPECT_EQ(manager.device(), rank.on_gpu() ? rank.index() % gpu::count() : -1);
    EXPECT_TRUE(contains(manager.describe(),
                         {rank.on_gpu() ? "backend: cuda" : "backend: host", "asked for"}));
    EXPECT_TRUE(contains(manager.describe(),
                         {rank.world().mapping == Mapping::nccl ? "mapping: nccl" : "mapping: ipc",
                          rank.world().spans_nodes() ? "network: ucx" : "network: off"}));
    if (rank.on_gpu()) {
      EXPECT_EQ(gpu::selected(), 0);
    }
  });
}

}  // namespace
}  // namespace ub::test
