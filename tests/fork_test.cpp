// A rank forks, as PyTorch's DataLoader does.

#include <sys/wait.h>

#include <csignal>
#include <thread>

#include <userbuffers/userbuffers.h>

#include "base/file_descriptor.hpp"
#include "support/worlds.hpp"

namespace ub::test {
namespace {

/// A forked child, whose failures are the test's.
class Child {
 public:
  explicit Child(const std::function<void()>& body) : pid_(::fork()) {
    if (pid_ != 0) return;
    sigset_t none;
    ::sigemptyset(&none);
    ::pthread_sigmask(SIG_SETMASK, &none, nullptr);
    ::alarm(20);
    EXPECT_NO_THROW(body());
    exit_with_verdict();
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    int status = -1;
    ::waitpid(pid_, &status, 0);
    EXPECT_EQ(status, 0);
  }

 private:
  pid_t pid_;
};

class Fork : public WorldTest {};

INSTANTIATE_TEST_SUITE_P(, Fork,
                         testing::Values(World{Backend::host, 2}, World{Backend::cuda, 2},
                                         World{Backend::host, 2, "ab", "tcp"}),
                         testing::PrintToStringParamName());

/// One of each kind of object that stands for a manager's state.
struct Objects {
  explicit Objects(const Rank& rank)
      : manager(rank.manager()), region(manager.allocate(4096, rank.stream())) {
    if (!rank.world().spans_nodes()) shared = manager.share(region.data());
  }

  UserBuffersManager manager;
  Communicator comm{manager};
  Region region;
  SharedRegion shared;
  GraphPool pool{manager};
  HeapAllocator allocator{manager};
  Registration registration = manager.register_memory(region.data(), 4096);
};

TEST_P(Fork, AChildIsRefusedEveryCallAndMayDestroyEverything) {
  run([](const Rank& rank) {
    std::optional<Objects> all(rank);
    const Trial trial(rank, all->manager, {few});
    void* block = all->allocator.allocate(64, 0, rank.stream());
    rank.barrier();
    if (rank.index() == 0) {
      const Child child([&] {
        const std::vector<std::function<void()>> calls{
            [&] { trial.enqueue(all->comm); },
            [&] { all->comm.abort("the child's reason"); },
            [&] { all->comm.refuse("the child's reason"); },
            [&] { all->comm.synchronize(); },
            [&] { (void)all->manager.allocate(1); },
            [&] { all->manager.reserve(1); },
            [&] { (void)all->manager.register_memory(nullptr, 0); },
            [&] { (void)all->manager.register_memory({}); },
            [&] { (void)all->manager.register_graph_inputs(); },
            [&] { all->manager.refuse_setup(ErrorCode::io, "the child's reason"); },
            [&] { (void)Communicator(all->manager); },
            [&] { all->region.mark_used({}); },
            [&] { all->pool.join({}); },
            [&] { (void)all->allocator.allocate(1, 0, {}); },
            [&] { all->allocator.memset(block, 0, 1); }};
        for (const auto& call : calls) {
          EXPECT_TRUE(fails(call, ErrorCode::invalid_state, {"forked"})) << &call - calls.data();
        }
        EXPECT_TRUE(fails([&] { all->shared.synchronize({}); }, ErrorCode::invalid_state));
        EXPECT_EQ(ub_barrier(reinterpret_cast<ub_communicator*>(&all->comm), nullptr, nullptr),
                  UB_ERROR_INVALID_STATE);
        auto* manager = reinterpret_cast<ub_manager*>(&all->manager);
        ub_registration* registration = nullptr;
        EXPECT_EQ(ub_register_memory(manager, nullptr, 0, &registration), UB_ERROR_INVALID_STATE);
        EXPECT_EQ(ub_register_graph_inputs(manager, nullptr), UB_ERROR_INVALID_STATE);
#ifndef __SANITIZE_THREAD__         // It ends a forked child that starts a thread.
        std::thread([] {}).join();  // It may get the identity of one of the parent's.
#endif
        all.reset();
      });
    }
    rank.barrier();
    EXPECT_TRUE(trial.run(all->comm));
    rank.barrier();
    if (rank.is_last()) all->comm.abort("enough");  // The parent still listens.
    EXPECT_TRUE(eventually([&] { return error_from([&] { all->comm.check(); }).has_value(); }));
  });
}

TEST_P(Fork, AChildIsToldThatItCannotUseUcxAfterItsParent) {
  if (!GetParam().spans_nodes()) GTEST_SKIP() << "it is about several nodes";
  run([](const Rank& rank) { (void)rank.manager(); });
  const Child child([] {
    run([](const Rank& rank) {
      EXPECT_TRUE(fails([&] { (void)rank.manager(); }, ErrorCode::unsupported, {"forked"}));
    });
  });
}

TEST(ForkOnTheHost, AChildSeesRegionsAsTheyWereAndNothingThatItWritesReachesARank) {
  auto managers = UserBuffersManager::create_all(2, {.backend = Backend::host});
  const std::array regions{managers[0].allocate(sizeof(int)), managers[1].allocate(sizeof(int))};
  const std::array<const void*, 2> pointers{regions[0].data(), regions[1].data()};
  const auto shared = UserBuffersManager::share_all(managers, pointers);
  const ub::Peers peers = shared[0].peers();
  *peers.at<int>(0) = *peers.at<int>(1) = 1;
  std::array<int, 2> pipe{};
  ASSERT_EQ(::pipe(pipe.data()), 0);
  const detail::FileDescriptor from_parent(pipe[0]);
  {
    const Child child([&] {
      char go = 0;
      EXPECT_EQ(::read(from_parent.get(), &go, 1), 1);
      EXPECT_EQ(*peers.at<int>(0), 1);
      *peers.at<int>(0) = *peers.at<int>(1) = 3;
      EXPECT_FALSE(peers.barrier());
    });
    *peers.at<int>(0) = 2;
    EXPECT_EQ(::write(detail::FileDescriptor(pipe[1]).get(), "", 1), 1);
  }
  EXPECT_EQ(*peers.at<int>(0), 2);
  EXPECT_EQ(*peers.at<int>(1), 1);
  EXPECT_NO_THROW(shared[0].synchronize({}));
  EXPECT_EQ(peers.internal.flags[1]->error, 0U);
}

TEST(ForkOnTheHost, AChildMayReadOnWithItsParentsReaderAndMakeManagersOfItsOwn) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer ends a forked child that starts a thread";
#endif
  const auto managers = UserBuffersManager::create_all(2, {.backend = Backend::host});
  StreamReader reader("/proc/self/exe");
  const Child child([&] {
    std::array<char, 4> start{};
    EXPECT_EQ(reader.read(start.data(), start.size()), 4U);
    EXPECT_EQ(std::string(start.data() + 1, 3), "ELF");
    run_world({Backend::host, 2}, [](const Rank& rank) {
      auto manager = rank.manager();
      Communicator comm(manager);
      EXPECT_TRUE(Trial(rank, manager, {many}).run(comm));
    });
  });
}

TEST(ForkOnTheHost, AChildDoesNotHideThatItsParentHasLeft) {
  auto managers = UserBuffersManager::create_all(2, {.backend = Backend::host, .timeout = 30s});
  auto comms = Communicator::create_all(managers);
  const pid_t child = ::fork();
  if (child == 0) {
    ::sleep(60);
    ::_exit(0);
  }
  ASSERT_GT(child, 0);
  comms.pop_back();
  managers.pop_back();
  EXPECT_TRUE(fails([&] { comms[0].all_reduce(nullptr, nullptr, 0, DataType::f32); },
                    ErrorCode::peer_lost, {"rank 1"}));
  ::kill(child, SIGKILL);
  ::waitpid(child, nullptr, 0);
}

}  // namespace
}  // namespace ub::test
