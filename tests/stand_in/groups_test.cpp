// NCCL's rules for groups and for the order of calls.

#include <algorithm>
#include <array>
#include <numeric>
#include <thread>

#include "job.hpp"

namespace ub::test {
namespace {

/// An all-reduce of one float is carried under it, and one of two is forwarded.
Settings limit_of_one_float() { return {{"RUN_MAX_SIZE", "4"}}; }

Result add(float* data, std::size_t count, ncclComm* comm) {
  return ncclAllReduce(data, data, count, f32, sum, comm, nullptr);
}

/// Five calls that are carried and forwarded by turns. Any other order gives another result.
struct Chain {
  std::array<float, 7> cells{1};

  void enqueue(ncclComm* comm) {
    for (std::size_t step = 0; step < 5; ++step) {
      // A forwarded call reads the element after its input too, and writes one more.
      const std::size_t count = 1 + step % 2;
      EXPECT_OK(ncclAllReduce(&cells[step], &cells[step + 1], count, f32, sum, comm, nullptr));
    }
  }
  [[nodiscard]] float result() const { return cells[5]; }
};

TEST(Groups, NothingStartsBeforeTheOutermostEnd) {
  run_job(2, [](const Process& process) {
    ncclComm* comm = process.join();
    float value = 1;
    bool is_done = false;
    EXPECT_OK(ncclGroupStart());
    EXPECT_OK(ncclGroupStart());
    EXPECT_OK(add(&value, 1, comm));
    EXPECT_OK(ncclOfALaterRelease(&is_done, comm));
    EXPECT_OK(ncclSignal(0, 0, 0, 0, comm, nullptr));
    EXPECT_OK(ncclGroupEnd());
    EXPECT_TRUE(value == 1 && !is_done && calls_of("Signal") == 0);
    EXPECT_OK(ncclGroupEnd());
    EXPECT_TRUE(value == 2 && is_done && calls_of("Signal") == 1);
    EXPECT_EQ(ncclGroupEnd(), Result::invalid_usage);
  });
}

TEST(Groups, EachThreadHasItsOwn) {
  run_job(2, [](const Process& process) {
    ncclComm* first = process.join(0);
    ncclComm* second = process.join(1);
    float value = 1;
    EXPECT_OK(ncclGroupStart());
    EXPECT_OK(add(&value, 1, first));
    std::thread([&] { EXPECT_EQ(sum_of(3, second), 6); }).join();
    EXPECT_EQ(value, 1);
    EXPECT_OK(ncclGroupEnd());
    EXPECT_EQ(value, 2);
  });
}

TEST(Groups, CarriedAndForwardedCallsKeepTheirOrderAlsoWhereOnlyOneRankGroupsThem) {
  const auto work = [](const Process& process) {
    ncclComm* comm = process.join();
    Chain chain;
    if (process.rank == 0) ncclGroupStart();
    chain.enqueue(comm);
    if (process.rank == 0) ncclGroupEnd();
    EXPECT_EQ(chain.result(), 32);
    EXPECT_EQ(calls_of("AllReduce"), 2);
  };
  run_job(2, work, limit_of_one_float());
}

TEST(Groups, InNonBlockingModeSuccessComesOnlyAfterCarriedAndForwardedCalls) {
  const auto work = [](const Process& process) {
    ncclComm* comm = process.join(0, {.blocking = 0});
    Chain chain;
    EXPECT_OK(ncclGroupStart());
    chain.enqueue(comm);
    EXPECT_EQ(ncclGroupEnd(), Result::in_progress);
    EXPECT_OK(poll_until_done(comm));
    EXPECT_EQ(chain.result(), 32);
    EXPECT_EQ(calls_of("AllReduce"), 2);
  };
  run_job(2, work, limit_of_one_float());
}

TEST(Groups, RanksMayListCommunicatorsInAnyOrder) {
  const auto work = [](const Process& process) {
    const std::array comms{process.join(0), process.join(1)};
    std::array<Chain, 2> chains;
    EXPECT_OK(ncclGroupStart());
    for (const int index : {process.rank, 1 - process.rank}) chains[index].enqueue(comms[index]);
    EXPECT_OK(ncclGroupEnd());
    for (const Chain& chain : chains) EXPECT_EQ(chain.result(), 32);
  };
  run_job(2, work, limit_of_one_float());
}

TEST(Groups, AnInvalidCallLeavesTheWholeGroupWithoutEffect) {
  run_job(2, [](const Process& process) {
    ncclComm* comm = process.join();
    float value = 1;
    bool is_done = false;
    // NCCL rejects the first, and the stand-in the second.
    for (const auto& [data, type] : {std::pair<float*, int>{&value, 99}, {nullptr, f32}}) {
      EXPECT_OK(ncclGroupStart());
      EXPECT_OK(add(&value, 1, comm));
      EXPECT_OK(ncclOfALaterRelease(&is_done, comm));
      EXPECT_EQ(ncclAllReduce(data, data, 1, type, sum, comm, nullptr), Result::invalid_argument);
      EXPECT_EQ(ncclGroupEnd(), Result::invalid_argument);
      EXPECT_TEXT(ncclGetLastError(nullptr), data == nullptr ? "null sendbuff" : "invalid type");
    }
    EXPECT_EQ(sum_of(2, comm), 4);
    EXPECT_TRUE(value == 1 && !is_done);
  });
}

TEST(Groups, NcclSimulatesAllCallsOfAGroupAndNoneRuns) {
  run_job(2, [](const Process& process) {
    ncclComm* comm = process.join();
    float value = 1;
    std::size_t calls = 0;
    EXPECT_OK(ncclGroupStart());
    EXPECT_OK(add(&value, 1, comm));
    EXPECT_OK(ncclSend(&value, 1, f32, 1 - process.rank, comm, nullptr));
    EXPECT_OK(ncclGroupSimulateEnd(&calls));
    EXPECT_EQ(calls, 2);
    EXPECT_EQ(sum_of(2, comm), 4);
    EXPECT_EQ(value, 1);
  });
}

TEST(Groups, ARingOfLargeMessagesEndsThoughEveryRankReceivesFirst) {
  run_job(3, [](const Process& process) {
    ncclComm* comm = process.join();
    const int before = (process.rank + 2) % 3;
    const Floats sent(4 << 20, static_cast<float>(process.rank));
    Floats received(sent.size());
    EXPECT_OK(ncclGroupStart());
    EXPECT_OK(ncclRecv(received.data(), sent.size(), f32, before, comm, nullptr));
    EXPECT_OK(ncclSend(sent.data(), sent.size(), f32, (process.rank + 1) % 3, comm, nullptr));
    EXPECT_OK(ncclGroupEnd());
    EXPECT_EQ(std::ranges::count(received, static_cast<float>(before)), sent.size());
    EXPECT_EQ(calls_of("Send") + calls_of("Recv"), 0);
  });
}

TEST(Groups, ThousandsOfMessagesToAPeerAndToOneselfArriveInOrder) {
  run_job(2, [](const Process& process) {
    ncclComm* comm = process.join();
    Floats sent(700);
    std::iota(sent.begin(), sent.end(), 0);
    std::array received{Floats(sent.size()), Floats(sent.size())};
    EXPECT_OK(ncclGroupStart());
    for (const int peer : {0, 1}) {
      for (const float& value : sent) EXPECT_OK(ncclSend(&value, 1, f32, peer, comm, nullptr));
      for (float& value : received[peer]) EXPECT_OK(ncclRecv(&value, 1, f32, peer, comm, nullptr));
    }
    EXPECT_OK(ncclGroupEnd());
    for (const Floats& values : received) EXPECT_EQ(values, sent);
  });
}

TEST(Groups, TwoRanksMaySwapTheContentsOfOneBuffer) {
  run_job(2, [](const Process& process) {
    ncclComm* comm = process.join();
    Floats data(1 << 20, static_cast<float>(process.rank));
    const int peer = 1 - process.rank;
    EXPECT_OK(ncclGroupStart());
    EXPECT_OK(ncclSend(data.data(), data.size(), f32, peer, comm, nullptr));
    EXPECT_OK(ncclRecv(data.data(), data.size(), f32, peer, comm, nullptr));
    EXPECT_OK(ncclGroupEnd());
    EXPECT_EQ(std::ranges::count(data, static_cast<float>(peer)), data.size());
  });
}

TEST(Groups, OneThreadMakesSplitsDrivesAndEndsAllRanks) {
  const auto work = [](const Process& process) {
    std::array<std::array<ncclComm*, 3>, 3> comms{};
    const auto in_a_group = [](const std::function<void(int)>& call) {
      EXPECT_OK(ncclGroupStart());
      for (int rank = 0; rank < 3; ++rank) call(rank);
      EXPECT_OK(ncclGroupEnd());
    };
    EXPECT_OK(ncclCommInitAll(comms[0].data(), 3, nullptr));
    in_a_group(
        [&](int rank) { EXPECT_OK(ncclCommInitRank(&comms[1][rank], 3, process.ids[0], rank)); });
    in_a_group([&](int rank) {
      EXPECT_OK(ncclCommSplit(comms[0][rank], 0, 0, &comms[2][rank], nullptr));
    });
    for (const auto& ranks : comms) {
      std::array<Chain, 3> chains;
      in_a_group([&](int rank) { chains[rank].enqueue(ranks[rank]); });
      for (const Chain& chain : chains) EXPECT_EQ(chain.result(), 243);
      in_a_group([&](int rank) { EXPECT_OK(ncclCommFinalize(ranks[rank])); });
      for (ncclComm* comm : ranks) EXPECT_OK(ncclCommDestroy(comm));
    }
  };
  EXPECT_TEXT(run_job(1, work, limit_of_one_float()), "carried 27 calls.* and forwarded 18$");
}

}  // namespace
}  // namespace ub::test
