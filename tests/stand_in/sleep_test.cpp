// ncclCommSuspend and ncclCommResume.

#include <sys/resource.h>

#include <array>
#include <fstream>
#include <sstream>

#include "job.hpp"

namespace ub::test {
namespace {

using detail::stand_in::suspend_memory;

Result add(ncclComm* comm, float* data) {
  return ncclAllReduce(data, data, 1, f32, sum, comm, nullptr);
}

/// The shared memory that this process maps, which holds the host backend's scratch. The memory
/// behind one file counts once.
std::size_t shared_bytes() {
  std::map<std::string, std::size_t> files;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::size_t begin = 0;
    std::size_t end = 0;
    char dash = 0;
    std::string access;
    std::string unused;
    std::string inode;
    std::istringstream(line) >> std::hex >> begin >> dash >> end >> access >> unused >> unused >>
        inode;
    if (access == "rw-s") files[inode] = end - begin;
  }
  std::size_t total = 0;
  for (const auto& [inode, bytes] : files) total += bytes;
  return total;
}

TEST(Sleep, TheScratchGoesAndComesBackWhileTheHeapAndASplitStayUsable) {
  run_job(2, [](const Process& process) {
    ncclComm* comm = process.join();
    ncclComm* child = nullptr;
    EXPECT_OK(ncclCommSplit(comm, 0, 0, &child, nullptr));
    float* data = nullptr;
    EXPECT_OK(ncclMemAlloc(reinterpret_cast<void**>(&data), 16));
    *data = 1;
    for (int round = 1; round <= 3; ++round) {
      const std::size_t awake = shared_bytes();
      EXPECT_OK(ncclCommSuspend(comm, suspend_memory));
      EXPECT_LT(shared_bytes(), awake);
      EXPECT_OK(add(child, data));
      EXPECT_OK(ncclCommResume(comm));
      EXPECT_OK(add(comm, data));
      EXPECT_EQ(calls_of("CommSuspend"), round);
      EXPECT_EQ(calls_of("CommResume"), round);
    }
    EXPECT_EQ(*data, 64);
    EXPECT_EQ(calls_of("AllReduce"), 0);
  });
}

TEST(Sleep, ACallWhileSuspendedIsRefusedOnItsRankAlone) {
  for (const char* limit : {"64M", "0"}) {
    const auto work = [](const Process& process) {
      ncclComm* comm = process.join();
      float value = 1;
      EXPECT_OK(ncclCommSuspend(comm, suspend_memory));
      if (process.rank == 0) {
        EXPECT_EQ(add(comm, &value), Result::invalid_usage);
        EXPECT_TEXT(ncclGetLastError(comm), "call ncclCommResume first");
        EXPECT_OK(ncclGroupStart());
        EXPECT_OK(ncclSend(&value, 1, f32, 1, comm, nullptr));
        EXPECT_EQ(ncclGroupEnd(), Result::invalid_usage);
        EXPECT_OK(poll_until_done(comm));
      }
      EXPECT_OK(ncclGroupStart());
      EXPECT_OK(add(comm, &value));
      EXPECT_OK(ncclCommResume(comm));
      EXPECT_OK(ncclGroupEnd());
      EXPECT_EQ(value, 2);

      EXPECT_OK(ncclGroupStart());
      EXPECT_OK(add(comm, &value));
      EXPECT_OK(ncclCommSuspend(comm, suspend_memory));
      EXPECT_EQ(ncclGroupEnd(), Result::invalid_usage);
      EXPECT_EQ(sum_of(1, comm), 2);
    };
    run_job(2, work, {{"RUN_MAX_SIZE", limit}});
  }
}

TEST(Sleep, NcclsRulesForRepeatsFlagsAndGroupsHold) {
  run_job(2, [](const Process& process) {
    ncclComm* comm = process.join();
    EXPECT_EQ(ncclCommResume(comm), Result::invalid_usage);
    EXPECT_OK(ncclCommSuspend(comm, 0));
    EXPECT_EQ(sum_of(1, comm), 2);
    EXPECT_OK(ncclGroupStart());
    EXPECT_OK(ncclCommResume(comm));
    EXPECT_OK(ncclCommSuspend(comm, suspend_memory));
    EXPECT_OK(ncclGroupEnd());
    EXPECT_EQ(sum_of(1, comm), 2);
    EXPECT_OK(ncclCommSuspend(comm, suspend_memory));
    EXPECT_EQ(ncclCommSuspend(comm, suspend_memory), Result::invalid_usage);
    EXPECT_OK(ncclCommResume(comm));
    EXPECT_EQ(sum_of(1, comm), 2);
    EXPECT_OK(ncclCommSuspend(comm, suspend_memory));
    EXPECT_OK(process.rank == 0 ? ncclCommDestroy(comm) : ncclCommAbort(comm));
  });
}

TEST(Sleep, AResumeThatFindsNoMemoryLeavesItSuspendedUntilTheNext) {
  run_job(2, [](const Process& process) {
    ncclComm* comm = process.join();
    EXPECT_OK(ncclCommSuspend(comm, suspend_memory));
    rlimit usual{};
    ASSERT_EQ(::getrlimit(RLIMIT_FSIZE, &usual), 0);
    const rlimit tight{64 << 10, usual.rlim_max};  // The host's scratch is a file in memory.
    ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, process.rank == 1 ? &tight : &usual), 0);
    EXPECT_EQ(ncclCommResume(comm), Result::system_error);
    ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, &usual), 0);
    EXPECT_EQ(ncclCommSuspend(comm, suspend_memory), Result::invalid_usage);
    EXPECT_OK(ncclCommResume(comm));
    EXPECT_EQ(calls_of("CommSuspend"), 1);
    EXPECT_EQ(calls_of("CommResume"), 1);
    EXPECT_EQ(sum_of(1, comm), 2);
  });
}

TEST(Sleep, ABufferedSendOutlastsIt) {
  const std::string log = run_job(2, [](const Process& process) {
    ncclComm* comm = process.join();
    float value = process.rank == 0 ? 7 : 0;
    EXPECT_OK(process.rank == 0 ? ncclSend(&value, 1, f32, 1, comm, nullptr) : Result::success);
    EXPECT_OK(ncclCommSuspend(comm, suspend_memory));
    EXPECT_OK(ncclCommResume(comm));
    EXPECT_OK(process.rank == 1 ? ncclRecv(&value, 1, f32, 0, comm, nullptr) : Result::success);
    EXPECT_EQ(value, 7);
  });
  EXPECT_TEXT(log, "keeps its scratch: .*not yet received");
}

TEST(Sleep, CommunicatorsThatShareAManagerSleepAtOnceInAnyOrder) {
  for (const int blocking : {1, 0}) {
    const std::string log = run_job(3, [=](const Process& process) {
      std::array<ncclComm*, 3> comms{process.join(0, {.blocking = blocking})};
      for (const int index : {1, 2}) {
        ncclCommSplit(comms[0], index == 1 ? 0 : process.rank % 2, 0, &comms[index], nullptr);
        EXPECT_OK(poll_until_done(comms[0]));
      }
      const auto for_all = [&](const std::function<Result(ncclComm*)>& call) {
        EXPECT_OK(blocking != 0 ? ncclGroupStart() : Result::success);
        for (int index = 0; index < 3; ++index)
          EXPECT_FALSE(is_error(call(comms[(index + process.rank) % 3])));
        EXPECT_OK(blocking != 0 ? ncclGroupEnd() : Result::success);
        for (ncclComm* comm : comms) EXPECT_OK(poll_until_done(comm));
      };
      for (int round = 0; round < 3; ++round) {
        for_all([](ncclComm* comm) { return ncclCommSuspend(comm, suspend_memory); });
        for_all(ncclCommResume);
        EXPECT_EQ(sum_of(1, comms[0]) + sum_of(1, comms[1]), 6);
        EXPECT_EQ(sum_of(1, comms[2]), process.rank == 1 ? 1 : 2);
      }
    });
    EXPECT_FALSE(matches(log, "warning")) << log;
  }
}

TEST(Sleep, OneThreadSuspendsAllRanksInAGroup) {
  run_job(1, [](const Process& /*process*/) {
    std::array<ncclComm*, 2> comms{};
    std::array<float, 2> values{1, 2};
    EXPECT_OK(ncclCommInitAll(comms.data(), 2, nullptr));
    const auto for_both = [](const std::function<Result(int)>& call) {
      EXPECT_OK(ncclGroupStart());
      for (const int rank : {0, 1}) EXPECT_OK(call(rank));
      EXPECT_OK(ncclGroupEnd());
    };
    const std::size_t awake = shared_bytes();
    for_both([&](int rank) { return ncclCommSuspend(comms[rank], suspend_memory); });
    EXPECT_LT(shared_bytes(), awake);
    for_both([&](int rank) { return ncclCommResume(comms[rank]); });
    for_both([&](int rank) { return add(comms[rank], &values[rank]); });
    EXPECT_EQ(values[1], 3);
    EXPECT_EQ(calls_of("AllReduce"), 0);
  });
}

}  // namespace
}  // namespace ub::test
