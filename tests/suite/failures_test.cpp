#include <atomic>
#include <csignal>
#include <thread>

#include "manager/access.hpp"
#include "support/prepared.hpp"
#include "support/worlds.hpp"

namespace ub::test {
namespace {

/// A call and the wait for it, either of which may throw.
auto calling(const Rank& rank, Communicator& comm, const Trial& trial) {
  return [&] {
    trial.enqueue(comm);
    comm.synchronize(rank.stream());
  };
}

TEST_P(Peers, RanksThatDisagreeOnACallAllGetBothValues) {
  struct Case {
    Message usual;
    Message odd;
    std::string field, usual_value, odd_value;
  };
  const std::vector<Case> cases{
      {{4}, {5}, "count", "4", "5"},
      {{many}, {many - 1}, "count", "300007", "300006"},
      {{4}, {many}, "count", "4", "300007"},
      {{many}, {0}, "count", "300007", "0"},
      {{4, DataType::f16}, {4, DataType::bf16}, "type", "f16", "bf16"},
      {{many}, {many, DataType::f32, ReduceOp::max}, "op", "sum", "max"},
  };
  run([&](const Rank& rank) {
    for (const Case& one : cases) {
      auto manager = rank.manager();
      auto comm = sized_communicator(manager, rank.cramped_sizing());
      const Trial trial(rank, manager, rank.is_last() ? one.odd : one.usual,
                        Placing::mixed(rank, 1));
      EXPECT_TRUE(fails(calling(rank, comm, trial), ErrorCode::mismatch,
                        {"the " + one.field, "has " + one.usual_value,
                         last_rank(rank) + " has " + one.odd_value}));
      EXPECT_TRUE(trial.output_is_nan());
    }
  });
}

TEST_P(Peers, AMismatchOfPacketsInTwoStepsPoisonsEverySlice) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    const detail::Sizing sizing = rank.cramped_sizing();
    auto comm = sized_communicator(manager, sizing, {.algorithm = Algorithm::packet});
    const std::size_t count = sizing.packet_capacity / sizeof(float) + (rank.is_last() ? 1 : 3);
    const Trial trial(rank, manager, {count});
    EXPECT_TRUE(fails(calling(rank, comm, trial), ErrorCode::mismatch, {"the count"}));
    EXPECT_TRUE(trial.output_is_nan());
  });
}

TEST_P(Peers, TheTagAndTheCollectiveAndTheAlgorithmArePartOfTheAgreement) {
  using detail::Signature;
  const std::vector<std::pair<std::string, std::function<void(Signature&)>>> changes{
      {"tag", [](Signature& call) { call.options.tag = 1ULL << 40; }},
      {"collective",
       [](Signature& call) { call.operation = detail::operation_of<collective::AllGather>; }},
      {"algorithm",
       [](Signature& call) {
         call.algorithm = call.algorithm == algorithms[0] ? algorithms[1] : algorithms[0];
       }},
  };
  run([&](const Rank& rank) {
    for (const auto& [part, change] : changes) {
      auto manager = rank.manager();
      Communicator comm(manager);
      const Trial trial(rank, manager, {4});
      auto& core = *detail::Access::core(comm);
      auto call = prepared_sum(comm, trial, 4, rank.stream());
      Signature signature =
          Signature::decode(std::span(call.header).first<detail::field::signature>());
      if (rank.is_last()) change(signature);
      std::ranges::copy(signature.encode(), call.header);
      if (signature.algorithm != call.plan.algorithm && !rank.world().spans_nodes()) {
        detail::Planner planner = core.planner();
        planner.preference = signature.algorithm;
        detail::choose_and_plan<collective::AllReduce>(call, planner, std::nullopt);
        call.launch.kernel = call.plan.algorithm == Algorithm::packet
                                 ? detail::kernel_of<detail::OneShotKernel>
                                 : detail::kernel_of<detail::TwoShotReduceKernel>;
      }
      const auto launch = [&] {
        core.launch(call, call.launch, rank.stream());
        comm.synchronize(rank.stream());
      };
      EXPECT_TRUE(fails(launch, ErrorCode::mismatch, {"the " + part, last_rank(rank) + " has"}));
    }
  });
}

TEST_P(Pair, TheCallersTagMustAgree) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const auto tagged = [&](std::uint64_t tag) {
      comm.all_reduce(nullptr, nullptr, 0, DataType::f32, rank.stream(), {.tag = tag});
      comm.synchronize(rank.stream());
    };
    tagged(7);
    EXPECT_TRUE(fails([&] { tagged(8 + rank.index()); }, ErrorCode::mismatch,
                      {"call 2", "rank 0 has 8", "rank 1 has 9"}));
  });
}

TEST_P(Pair, TheDigestOfTheCallersShapeMustAgree) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const auto call = [&](std::uint32_t digest) {
      comm.all_reduce(nullptr, nullptr, 0, DataType::f32, rank.stream(), {.shape_digest = digest});
      comm.synchronize(rank.stream());
    };
    call(0xffffffff);
    EXPECT_TRUE(fails([&] { call(0xa0 + rank.index()); }, ErrorCode::mismatch,
                      {"shape or type", "000000a0", "000000a1"}));
  });
}

TEST_P(Pair, AFailedCallLeavesNoPlausibleValueInAnOutputOfAnyType) {
  const std::vector<std::pair<DataType, std::vector<int>>> poisons{
      {DataType::i32, {0, 0, 0, 0x80}}, {DataType::i64, {0, 0, 0, 0, 0, 0, 0, 0x80}},
      {DataType::i8, {0x80}},           {DataType::u8, {0xff}},
      {DataType::boolean, {0xff}},      {DataType::f4_e2m1, {0x7f}}};
  run([&](const Rank& rank) {
    for (int turn = 0; const auto& [type, poison] : poisons) {
      auto manager = rank.manager();
      Communicator comm(manager, {.algorithm = algorithms[turn++ % 2]});
      const Guarded input(rank, manager, size_in_bytes(type, few));
      const Guarded output(rank, manager, 2 * input.size());
      output.clear();
      const auto call = [&, type = type] {
        comm.all_gather(input.data(), output.data(), few, type, rank.stream(),
                        {.tag = rank.is_last() ? 1U : 0U});
        comm.synchronize(rank.stream());
      };
      EXPECT_TRUE(fails(call, ErrorCode::mismatch));
      Bytes expected(output.size());
      for (std::size_t i = 0; i < expected.size(); ++i) {
        expected[i] = static_cast<std::byte>(poison[i % poison.size()]);
      }
      EXPECT_TRUE(output.holds(expected));
    }
  });
}

TEST_P(Pair, AnOffsetBeyondAPeersHeapIsNeverFollowed) {
  run_on_one_node([](const Rank& rank) {
    for (const detail::Word location : {1ULL << 40, 5ULL << 56, 200ULL << 56}) {
      auto manager = rank.manager();
      Communicator comm(manager);
      const Trial trial(rank, manager, {many});
      auto& core = *detail::Access::core(comm);
      auto call = prepared_sum(comm, trial, many, rank.stream());
      if (rank.is_last()) call.header[detail::field::signature + detail::slot::output] = location;
      const auto launch = [&] {
        core.launch(call, call.launch, rank.stream());
        comm.synchronize(rank.stream());
      };
      EXPECT_TRUE(fails(launch, ErrorCode::system, {"rank 1", "outside its heap"}));
    }
  });
}

TEST_P(Peers, AnAbsentRankIsNamedInATimeOutThatEverybodySees) {
  run([](const Rank& rank) {
    for (const std::size_t count : {std::size_t{4}, many}) {
      auto manager = rank.manager();
      // Only rank 0 runs out of time. The others hear of it.
      Communicator comm(manager, {.timeout = rank.index() == 0 ? 1s : 30s});
      const Trial trial(rank, manager, {count}, {.in_place = true});
      rank.barrier();
      if (rank.is_last()) {
        rank.barrier();
        // No peer can write the word that its kernel reads on entry, so the news takes a moment.
        if (!rank.world().maps_all_heaps()) std::this_thread::sleep_for(300ms);
      }
      EXPECT_TRUE(fails(calling(rank, comm, trial), ErrorCode::timeout,
                        {last_rank(rank) + " timed out", "rank 0 waited 1 s", "call 1"}));
      EXPECT_TRUE(trial.output_is_nan());
      EXPECT_EQ(error_from([&] { comm.check(); }).value_or(Error(ErrorCode::system, "")).rank(),
                rank.size() - 1);
      if (!rank.is_last()) rank.barrier();
    }
  });
}

TEST_P(Peers, ARankThatLeavesEarlyIsNamedLongBeforeTheTimeOut) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    // These may outlive the rank's manager, and must not hide that it has left.
    const HeapAllocator allocator(manager);
    const GraphPool pool(manager);
    const Trial trial(rank, manager, {many});
    if (rank.is_last()) {
      const auto ended = std::pair(std::move(comm), std::move(manager));
    } else {
      EXPECT_TRUE(fails(calling(rank, comm, trial), ErrorCode::peer_lost, {last_rank(rank)}));
    }
    rank.barrier();
  });
}

TEST_P(Peers, ARankThatDestroysOnlyItsCommunicatorIsNamedAfterItsLastCall) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    std::optional<Communicator> comm(manager);
    const Trial trial(rank, manager, {many});
    if (rank.index() == 0) rank.delay(50ms);
    trial.enqueue(*comm);
    if (rank.is_last()) {
      comm.reset();
    } else {
      comm->synchronize(rank.stream());
    }
    EXPECT_TRUE(trial.verify());
    rank.barrier();
    if (!rank.is_last()) {
      EXPECT_TRUE(fails(calling(rank, *comm, trial), ErrorCode::peer_lost,
                        {last_rank(rank), "call 2", "has destroyed this communicator"}));
    }
    rank.barrier();
  });
}

TEST_P(Trio, ALateRankDoesNotHideOneThatHasLeft) {
  for (const std::size_t count : {few, many}) {
    run([=](const Rank& rank) {
      std::optional manager(rank.manager());
      std::optional<Communicator> comm(*manager);
      rank.barrier();
      if (rank.is_last()) {
        comm.reset();
        manager.reset();
      }
      if (rank.index() == 0) {
        const Trial trial(rank, *manager, {count});
        EXPECT_TRUE(fails(calling(rank, *comm, trial), ErrorCode::peer_lost, {"rank 2"}));
      }
      rank.barrier();
    });
  }
}

TEST_P(Pair, ACallbackMayBlockAndHasTheSignalsOfTheProgram) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    std::atomic<int> running = 0;
    const auto wait_for_the_other = [&](const Error& /*error*/) {
      sigset_t blocked;
      ::pthread_sigmask(SIG_SETMASK, nullptr, &blocked);
      EXPECT_EQ(::sigismember(&blocked, SIGTERM), 0) << "it could not raise one";
      ++running;
      EXPECT_TRUE(eventually([&] { return running == 2; }));
    };
    Communicator first(manager, {.on_error = wait_for_the_other});
    const Communicator second(manager, {.on_error = wait_for_the_other});
    if (rank.is_last()) first.abort("enough");
    EXPECT_TRUE(eventually([&] { return running == 2; }));
  });
}

TEST_P(Peers, AnAbortFreesWaitingPeersAndGivesThemTheReason) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const Trial trial(rank, manager, {many});
    rank.barrier();
    if (rank.is_last()) {
      std::this_thread::sleep_for(100ms);
      comm.abort("out of KV cache");
    }
    EXPECT_TRUE(fails(calling(rank, comm, trial), ErrorCode::aborted,
                      {last_rank(rank) + " aborted: out of KV cache"}));
  });
}

TEST_P(Peers, AnAbortFromAnotherThreadFreesItsOwnRank) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const Trial trial(rank, manager, {4});
    rank.barrier();
    if (rank.index() == 0) {
      const std::jthread watchdog([&] {
        std::this_thread::sleep_for(100ms);
        comm.abort("watchdog " + std::string(1000, 'x'));
      });
      EXPECT_TRUE(fails(calling(rank, comm, trial), ErrorCode::aborted, {"watchdog xxx"}));
    }
    EXPECT_TRUE(eventually([&] { return error_from([&] { comm.check(); }).has_value(); }));
    EXPECT_TRUE(fails([&] { comm.check(); }, ErrorCode::aborted, {"rank 0", "watchdog"}));
  });
}

TEST_P(Peers, AFailureEndsTheManagersOtherCommunicatorsOnEveryRank) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator first(manager, {.timeout = 100ms});
    Communicator second(manager);
    const Trial trial(rank, manager, {many});
    rank.barrier();
    // A late peer of the first call could still write to this buffer. Only rank 0 knows of that.
    if (rank.index() == 0) {
      EXPECT_TRUE(fails(calling(rank, first, trial), ErrorCode::timeout));
    }
    EXPECT_TRUE(fails(calling(rank, second, trial), ErrorCode::timeout,
                      {"rank 0 aborted: another collective"}));
    EXPECT_NE(error_from([&] { second.check(); }).value_or(Error(ErrorCode::system, "", 0)).rank(),
              0);
  });
}

TEST_P(Peers, AFailureIsStickyAndEndsTheManagerAndANewOneWorks) {
  run([](const Rank& rank) {
    {
      auto manager = rank.manager();
      std::atomic<int> callbacks = 0;
      Communicator comm(manager, {.on_error = [&](const Error& error) {
                          EXPECT_EQ(error.code(), ErrorCode::mismatch);
                          ++callbacks;
                        }});
      const Trial bad(rank, manager, {rank.is_last() ? 5U : 4U});
      const Trial good(rank, manager, {4});
      EXPECT_TRUE(fails(calling(rank, comm, bad), ErrorCode::mismatch));
      EXPECT_TRUE(fails([&] { good.enqueue(comm); }, ErrorCode::mismatch));
      EXPECT_TRUE(fails([&] { comm.check(); }, ErrorCode::mismatch));
      EXPECT_TRUE(fails([&] { comm.synchronize(rank.stream()); }, ErrorCode::mismatch));
      EXPECT_TRUE(fails([&] { (void)manager.allocate(1); }, ErrorCode::invalid_state,
                        {"disagree", "new manager"}));
      EXPECT_TRUE(fails([&] { manager.reserve(1); }, ErrorCode::invalid_state));
      EXPECT_TRUE(fails([&] { Communicator{manager}; }, ErrorCode::invalid_state));
      EXPECT_TRUE(eventually([&] { return callbacks > 0; }));
      std::this_thread::sleep_for(50ms);
      EXPECT_EQ(callbacks, 1);
    }
    auto manager = rank.manager();
    Communicator comm(manager);
    EXPECT_TRUE(Trial(rank, manager, {many}).run(comm));
  });
}

}  // namespace
}  // namespace ub::test
