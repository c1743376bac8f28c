// Ranks that die, disagree or stall, and the ways out that NCCL offers.

#include <array>
#include <cstdlib>
#include <thread>

#include "job.hpp"

namespace ub::test {
namespace {

Result add(ncclComm* comm, std::size_t count = 4) {
  Floats data(count);
  return ncclAllReduce(data.data(), data.data(), count, f32, sum, comm, nullptr);
}

void await_all(const Process& process) {
  process.signal(std::to_string(process.rank));
  for (int rank = 0; rank < process.size; ++rank) process.await(std::to_string(rank));
}

/// On the host, a thread that waits in a call stands for a kernel.
std::jthread start_kernel(ncclComm* comm) {
  count_kernels(1);
  return std::jthread([comm] {
    EXPECT_EQ(add(comm), Result::remote_error);
    count_kernels(-1);
  });
}

/// The error is there for a program that polls, and for one that only makes its next call.
void expect_failure(ncclComm* comm, Result result, Result expected, const char* text) {
  EXPECT_EQ(result, expected);
  EXPECT_TEXT(ncclGetLastError(nullptr), text);
  EXPECT_EQ(poll_until_done(comm), expected);
  EXPECT_EQ(add(comm), expected);
  EXPECT_TEXT(ncclGetLastError(comm), text);
}

TEST(Failures, ADeadRankIsNamedAtOnceAlsoInACallThatWouldBeForwarded) {
  for (const char* limit : {"64M", "0"}) {
    const auto work = [](const Process& process) {
      ncclComm* comm = process.join();
      await_all(process);
      if (process.rank == 1) die();
      expect_failure(comm, add(comm), Result::remote_error, "rank 1 ");
      EXPECT_EQ(calls_of("AllReduce"), 0);
      EXPECT_OK(ncclCommAbort(comm));
    };
    EXPECT_TEXT(run_job(3, work, {{"RUN_MAX_SIZE", limit}}),
                "warning: an NCCL communicator has failed: .*rank 1 ");
  }
}

TEST(Failures, ARankThatDisagreesIsNamedWhicheverCallsAreForwarded) {
  for (const char* limit : {"64M", "16", "0"}) {
    const auto work = [](const Process& process) {
      ncclComm* comm = process.join();
      expect_failure(comm, add(comm, process.rank == 2 ? 5 : 4), Result::invalid_usage, "rank 2");
      EXPECT_EQ(calls_of("AllReduce"), 0);
    };
    run_job(3, work, {{"RUN_MAX_SIZE", limit}});
  }
}

TEST(Failures, AWaitLogsTheAwaitedRankAndLaterFails) {
  const auto work = [](const Process& process) {
    ncclComm* comm = process.join();
    if (process.rank == 1) return process.await("failed");
    expect_failure(comm, add(comm), Result::remote_error, "rank 1 ");
    process.signal("failed");
  };
  EXPECT_TEXT(run_job(2, work, {{"TIMEOUT", "2"}}), "warning: it has spent 1 s waiting for rank 1");
}

TEST(Failures, TheTimeOutIsAnHourUnlessItIsSet) {
  const auto work = [](const Process& process) { EXPECT_EQ(sum_of(1, process.join()), 2); };
  EXPECT_TEXT(run_job(2, work, {{"LOG", "info"}}), "time-out 3600 s");
}

TEST(Failures, OneThreadAbortsTwoCommunicatorsWhoseCallsWait) {
  run_job(2, [](const Process& process) {
    const std::array comms{process.join(0), process.join(1)};
    if (process.rank == 1) {
      process.await("aborted");
      for (ncclComm* comm : comms)
        expect_failure(comm, add(comm), Result::remote_error, "rank 0 .*ncclCommAbort");
      return;
    }
    std::array waits{start_kernel(comms[0]), start_kernel(comms[1])};
    std::this_thread::sleep_for(500ms);
    for (const int index : {0, 1}) {
      EXPECT_LT(time_of([&] {
                  EXPECT_OK(ncclCommAbort(comms[index]));
                  waits[index].join();
                }),
                2s);
    }
    EXPECT_EQ(calls_of("CommAbort"), 2);
    EXPECT_EQ(calls_of("MemFree"), 2);  // The last abort leaves nothing running.
    process.signal("aborted");
  });
}

TEST(Failures, AProcessExitsWhileAKernelHoldsUpAnAbort) {
  run_job(2, [](const Process& process) {
    const std::array comms{process.join(0), process.join(1)};
    if (process.rank == 1) {
      process.await("exited");
      return;
    }
    static const Process exiting = process;
    // It runs after the stand-in's handler, as CUDA's does.
    static_cast<void>(std::atexit([] {
      exiting.signal("exited");
      if (calls_of("MemFree") != 1) std::_Exit(1);
    }));
    start_kernel(comms[1]).detach();
    std::this_thread::sleep_for(500ms);
    EXPECT_LT(time_of([&] { EXPECT_OK(ncclCommAbort(comms[0])); }), 2s);
    EXPECT_EQ(calls_of("MemFree"), 0);
  });
}

TEST(Failures, AbortingAnIdleChildLeavesItsParentWorking) {
  run_job(2, [](const Process& process) {
    ncclComm* parent = process.join();
    ncclComm* child = nullptr;
    EXPECT_OK(ncclCommSplit(parent, 0, 0, &child, nullptr));
    EXPECT_EQ(sum_of(1, child), 2);
    EXPECT_OK(ncclCommAbort(child));
    EXPECT_EQ(sum_of(2, parent), 4);
  });
}

TEST(Failures, AnAbortEndsANonBlockingInitOrSplitThatARankNeverJoins) {
  run_job(2, [](const Process& process) {
    ncclComm* parent = process.join(0, {.blocking = 0});
    if (process.rank == 1) return process.await("aborted");
    Config config{.blocking = 0};
    ncclComm* lonely = nullptr;
    ncclComm* child = nullptr;
    EXPECT_EQ(ncclCommInitRankConfig(&lonely, 2, process.ids[1], 0, &config), Result::in_progress);
    EXPECT_EQ(ncclCommSplit(parent, 0, 0, &child, nullptr), Result::in_progress);
    EXPECT_EQ(add(parent), Result::invalid_argument);
    EXPECT_TEXT(ncclGetLastError(parent), "still in progress");
    EXPECT_EQ(ncclCommDestroy(parent), Result::invalid_argument);
    std::this_thread::sleep_for(200ms);
    for (ncclComm* comm : {lonely, parent})
      EXPECT_LT(time_of([&] { EXPECT_OK(ncclCommAbort(comm)); }), 2s);
    EXPECT_EQ(child, nullptr);
    process.signal("aborted");
  });
}

TEST(Failures, FinalizeAndDestroyDoNotWaitForARankThatHasExited) {
  const std::string log = run_job(2, [](const Process& process) {
    ncclComm* comm = process.join();
    EXPECT_EQ(sum_of(1, comm), 2);
    if (process.rank == 1) return process.signal("leaving");
    process.await("leaving");
    std::this_thread::sleep_for(200ms);
    EXPECT_LT(time_of([&] {
                EXPECT_OK(ncclCommFinalize(comm));
                EXPECT_OK(poll_until_done(comm));
                EXPECT_OK(ncclCommDestroy(comm));
              }),
              2s);
  });
  EXPECT_FALSE(matches(log, "warning")) << log;
}

TEST(Failures, TheSurvivorsShrinkTheCommunicatorAndAreCarriedAgain) {
  for (const bool revokes : {false, true}) {
    run_job(3, [=](const Process& process) {
      ncclComm* comm = process.join();
      await_all(process);
      int dead = 0;
      if (process.rank == dead) die();
      EXPECT_EQ(add(comm), Result::remote_error);
      EXPECT_OK(revokes ? ncclCommRevoke(comm, 0) : Result::success);
      ncclComm* survivors = nullptr;
      EXPECT_OK(ncclCommShrink(comm, &dead, 1, &survivors, nullptr, revokes ? 0 : 1));
      EXPECT_OK(poll_until_done(comm));
      EXPECT_OK(ncclCommAbort(comm));
      EXPECT_EQ(sum_of(1, survivors), 2);
      EXPECT_EQ(calls_of("AllReduce"), 0);
    });
  }
}

}  // namespace
}  // namespace ub::test
