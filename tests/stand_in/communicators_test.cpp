// Making and ending communicators, and which of them are carried.

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <set>
#include <thread>

#include "job.hpp"

namespace ub::test {
namespace {

ncclComm* split(ncclComm* parent, int color, int key = 0) {
  ncclComm* child = nullptr;
  EXPECT_OK(ncclCommSplit(parent, color, key, &child, nullptr));
  return child;
}

TEST(Communicators, ASplitSharesItsParentsHeapAndMayOutliveIt) {
  const auto work = [](const Process& process) {
    ncclComm* parent = process.join();
    ncclComm* child = split(parent, process.rank == 1 ? -1 : 7, -process.rank);
    EXPECT_OK(ncclCommDestroy(parent));
    EXPECT_EQ(child == nullptr, process.rank == 1);
    if (child == nullptr) return;
    const auto own = static_cast<float>(process.rank);
    Floats all(2);
    EXPECT_OK(ncclAllGather(&own, all.data(), 1, f32, split(child, 0), nullptr));
    EXPECT_EQ(all, Floats({2, 0}));
    EXPECT_EQ(calls_of("AllGather"), 0);
  };
  const std::string log = run_job(3, work, {{"LOG", "info"}});
  EXPECT_TEXT(log, "communicator of 2 ranks, on its parent's heap");
  EXPECT_FALSE(matches(log, "communicator of 2 ranks, on a manager of its own"));
}

TEST(Communicators, InNonBlockingModeAChildsHandleComesOnlyWhenItIsReady) {
  run_job(2, [](const Process& process) {
    ncclComm* parent = process.join(0, {.blocking = 0});
    ncclComm* child = nullptr;
    EXPECT_EQ(ncclCommSplit(parent, 0, 0, &child, nullptr), Result::in_progress);
    while (std::atomic_ref(child).load() == nullptr) std::this_thread::yield();
    EXPECT_EQ(sum_of(1, child), 2);
    EXPECT_EQ(calls_of("AllReduce"), 0);
    EXPECT_OK(poll_until_done(parent));
    EXPECT_EQ(ncclCommFinalize(child), Result::in_progress);
    EXPECT_OK(poll_until_done(child));
    EXPECT_OK(ncclCommDestroy(child));
  });
}

TEST(Communicators, EachCallReachesNcclOnceAndAReusedHandleHasNoOldState) {
  constexpr int rounds = 100;
  const auto work = [](const Process& process) {
    // It keeps a heap open, which would serve NCCL's own ncclMemAlloc if that looped through us.
    ncclComm* world = process.join();
    std::set<ncclComm*> handles;
    for (int round = 0; round < rounds; ++round) {
      const int first_size = 1 + round % 3;
      const bool is_first = process.rank < first_size;
      ncclComm* parent = split(world, is_first ? 0 : 1);
      ncclComm* child = split(parent, 0);
      for (ncclComm* comm : {parent, child}) {
        handles.insert(comm);
        EXPECT_EQ(sum_of(1, comm), is_first ? first_size : 3 - first_size);
        EXPECT_OK(ncclCommFinalize(comm));
        EXPECT_OK(ncclCommDestroy(comm));
      }
    }
    EXPECT_EQ(handles.size(), 2);
    for (const char* name :
         {"CommSplit", "CommFinalize", "CommDestroy", "CommWindowDeregister", "MemFree"})
      EXPECT_EQ(calls_of(name), 2 * rounds) << name;
    EXPECT_EQ(calls_of("MemAlloc"), 2 * rounds + 1);
  };
  const std::string log = run_job(3, work);
  EXPECT_TEXT(log, "carried 132 calls.* and forwarded 68$");
  EXPECT_TEXT(log, "68 ncclAllReduce forwarded, since the communicator has one rank");
}

TEST(Communicators, AllRanksForwardIfOneIsNotUnderUbRun) {
  for (const int outsider : {0, 2}) {
    const std::string log = run_job(3, [=](const Process& process) {
      // Nothing takes over NCCL's second names.
      const bool is_outside = process.rank == outsider;
      ncclComm* comm = nullptr;
      float value = 1;
      EXPECT_OK((is_outside ? pncclCommInitRank : ncclCommInitRank)(&comm, 3, process.ids[0],
                                                                    process.rank));
      EXPECT_OK((is_outside ? pncclAllReduce : ncclAllReduce)(&value, &value, 1, f32, sum, comm,
                                                              nullptr));
      EXPECT_EQ(value, 3);
    });
    EXPECT_TEXT(log, "forwarded, since a rank is on another node or does not run under ub-run");
  }
}

TEST(Communicators, ASplitThatLeavesSuchARankOutIsCarried) {
  const std::string log = run_job(3, [](const Process& process) {
    ncclComm* comm = nullptr;
    ncclComm* child = nullptr;
    if (process.rank == 2) {
      EXPECT_OK(pncclCommInitRank(&comm, 3, process.ids[0], 2));
      EXPECT_OK(pncclCommSplit(comm, 1, 0, &child, nullptr));
      return;
    }
    UniqueId id = process.ids[0];
    EXPECT_OK(ncclCommInitRankScalable(&comm, 3, process.rank, 1, &id, nullptr));
    EXPECT_EQ(sum_of(1, split(comm, 0)), 2);
  });
  EXPECT_TEXT(log, "carried 1 calls.* and forwarded 0$");
}

TEST(Communicators, AllRanksForwardIfOneCannotSetUpAndTheLogSaysWhy) {
  for (const auto& [name, value] : Settings{{"RUN_MAX_SIZE", "plenty"}, {"ALGORITHM", "packet"}}) {
    const std::string log =
        run_job(3, [settings = Settings{{name, value}}](const Process& process) {
          if (process.rank == 1) set(settings);
          EXPECT_EQ(sum_of(1, process.join()), 3);
          EXPECT_EQ(calls_of("AllReduce"), 1);
        });
    EXPECT_TEXT(log, "warning: an NCCL communicator's calls all go to NCCL: .*" + value);
  }
}

TEST(Communicators, OneOfMoreThanSixteenRanksIsForwarded) {
  const std::string log = run_job(17, [](const Process& process) {
    ncclComm* comm = process.join();
    const auto own = static_cast<float>(process.rank);
    float next = -1;
    EXPECT_OK(ncclGroupStart());
    EXPECT_OK(ncclRecv(&next, 1, f32, (process.rank + 1) % 17, comm, nullptr));
    EXPECT_OK(ncclSend(&own, 1, f32, (process.rank + 16) % 17, comm, nullptr));
    EXPECT_OK(ncclGroupEnd());
    EXPECT_EQ(next, (process.rank + 1) % 17);
  });
  EXPECT_TEXT(log, "1 ncclSend forwarded, since the communicator has more than 16 ranks");
}

TEST(Communicators, SetUpRunsInTheProgramsContextAndNoCallChangesThat) {
  for (const int blocking : {1, 0}) {
    run_job(2, [=](const Process& process) {
      void* cuda = ::dlopen(UB_MOCK_CUDA, RTLD_NOW | RTLD_GLOBAL);
      ASSERT_NE(cuda, nullptr) << ::dlerror();
      const auto push = reinterpret_cast<int (*)(void*)>(::dlsym(cuda, "cuCtxPushCurrent_v2"));
      std::array<int, 2> greens{};
      void* green = nullptr;
      const auto expect_kept = [&](Result result, ncclComm* comm = nullptr) {
        EXPECT_OK(result == Result::in_progress ? poll_until_done(comm) : result);
        EXPECT_EQ(current_context(), green);
      };
      // The set-up begins by asking NCCL for the device.
      push(green = greens.data());
      ncclComm* parent = process.join(0, {.blocking = blocking});
      expect_kept(Result::success);
      EXPECT_EQ(context_in("CommCuDevice"), green);
      push(green = &greens[1]);
      ncclComm* child = nullptr;
      expect_kept(ncclCommSplit(parent, 0, 0, &child, nullptr), parent);
      EXPECT_EQ(context_in("CommCuDevice"), green);

      void* data = nullptr;
      expect_kept(ncclMemAlloc(&data, 16));
      expect_kept(ncclCommSuspend(child, 1), child);
      expect_kept(ncclCommResume(child), child);
      expect_kept(ncclCommFinalize(child), child);
      expect_kept(ncclCommDestroy(child));
      expect_kept(ncclCommAbort(parent));
      EXPECT_EQ(context_in("CommAbort"), green);
    });
  }
}

TEST(Communicators, NcclsOwnErrorAtInitComesThrough) {
  run_job(1, [](const Process& process) {
    ncclComm* comm = nullptr;
    EXPECT_EQ(ncclCommInitRank(&comm, 2, process.ids[0], 2), Result::invalid_argument);
    EXPECT_TEXT(ncclGetLastError(nullptr), "invalid rank requested");
    EXPECT_EQ(sum_of(1, process.join()), 1);
  });
}

}  // namespace
}  // namespace ub::test
