#include <thread>

#include "memory/access.hpp"
#include "memory/manager_core.hpp"
#include "support/worlds.hpp"

namespace ub::test {
namespace {

using detail::FileDescriptor;
using detail::Memory;
using detail::MemoryPointer;
using detail::WordAccess;

enum class Flaw { none, create, share, map, private_mapping, late_clearing };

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
    fail_if(Flaw::map);
    if (flaw_ == Flaw::private_mapping) return real_->create_shared(bytes);
    return real_->import_shared(descriptor, bytes);
  }
  // Threads neither export nor import, so each of those flaws shows here.
  void adopt_shared(const Memory& memory) override {
    fail_if(Flaw::share);
    fail_if(Flaw::map);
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
    real_->write(destination, source);
  }

  MemoryPointer create_private(std::size_t bytes) override { return real_->create_private(bytes); }
  MemoryPointer create_mailbox() override { return real_->create_mailbox(); }
  void load_words(std::span<WordAccess> words) override { real_->load_words(words); }
  void check_reachable(const void* pointer, std::size_t bytes, Stream stream,
                       std::string_view name) override {
    real_->check_reachable(pointer, bytes, stream, name);
  }

 private:
  void fail_if(Flaw flaw) const {
    if (flaw_ == flaw) throw Error(ErrorCode::out_of_memory, "a planted failure");
  }

  std::shared_ptr<MemoryDriver> real_;
  const Flaw& flaw_;
  bool are_threads_ = false;
};

/// The last rank has the flaw.
UserBuffersManager flawed_manager(const Rank& rank, const Flaw& flaw) {
  detail::Machine machine;
  if (rank.is_last()) {
    machine.open = [&](const detail::Placement& placement) {
      detail::Driver driver = detail::Machine().open(placement);
      driver.memory = std::make_shared<FlawedDriver>(driver.memory, flaw);
      return driver;
    };
  }
  return detail::Access::wrap<UserBuffersManager>(
      std::make_shared<detail::ManagerCore>(rank.bootstrap(), rank.options(), machine));
}

void expect_working(const Rank& rank, UserBuffersManager& manager) {
  Communicator comm(manager);
  EXPECT_TRUE(Trial(rank, manager, {few}).run(comm));
  EXPECT_TRUE(Trial(rank, manager, {many}).run(comm));
}

TEST_P(Peers, AFailureOfOneRankInSetUpReachesAllAndLeaksNothing) {
  run([](const Rank& rank) {
    auto lasting = rank.manager();  // The driver opens what it keeps for good.
    expect_working(rank, lasting);
    rank.barrier();
    const std::size_t descriptors = open_descriptors();
    rank.barrier();
    for (const Flaw flaw : {Flaw::create, Flaw::share, Flaw::map}) {
      EXPECT_TRUE(fails([&] { flawed_manager(rank, flaw); }, ErrorCode::out_of_memory,
                        {last_rank(rank), "a planted failure"}));
    }
    EXPECT_TRUE(eventually([&] { return open_descriptors() <= descriptors; }));
    rank.barrier();
  });
}

TEST_P(Peers, AFailedReserveOrCommunicatorLeavesTheManagerAsItWas) {
  run([](const Rank& rank) {
    Flaw flaw = Flaw::none;
    auto manager = flawed_manager(rank, flaw);
    const Usage before = manager.usage();
    for (const Flaw next : {Flaw::create, Flaw::share, Flaw::map}) {
      flaw = next;
      EXPECT_TRUE(
          fails([&] { manager.reserve(1 << 20); }, ErrorCode::out_of_memory, {last_rank(rank)}));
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
  run([](const Rank& rank) {
    EXPECT_TRUE(fails([&] { flawed_manager(rank, Flaw::private_mapping); }, ErrorCode::unsupported,
                      {last_rank(rank) + "'s stores do not reach"}));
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
    EXPECT_TRUE(fails(made_with([](auto& options) { options.node_id = "elsewhere"; }),
                      ErrorCode::unsupported, {last_rank(rank) + " on node elsewhere"}));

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
    EXPECT_TRUE(contains(manager.describe(), {rank.on_gpu() ? "backend: cuda" : "backend: host",
                                              "asked for", "mapping: ipc"}));
    if (rank.on_gpu()) {
      EXPECT_EQ(gpu::selected(), 0);
    }
  });
}

}  // namespace
}  // namespace ub::test
