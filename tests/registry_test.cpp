// Registered memory on the host, with a stand-in for CUDA IPC. tests/suite/registration_test.cpp
// has the real one.

#include "protocol/block/host_block.hpp"
#include "support/fake_ipc_manager.hpp"
#include "support/norm_trial.hpp"
#include "support/own_sum.hpp"
#include "support/prepared.hpp"
#include "support/simulated_streams.hpp"

namespace ub::test {
namespace {

constexpr std::size_t room = OwnSum::room;

/// One rank, whose input starts within an allocation, and whose output is in the heap.
class Owner {
 public:
  Owner(const Rank& rank, const std::shared_ptr<FakeIpc>& ipc)
      : manager(manager_with_fake_ipc(rank.bootstrap(), rank.options(), ipc, streams)),
        comm(sized_communicator(manager, rank.cramped_sizing())),
        memory(ipc->allocate(room)),
        output(manager.allocate(room)),
        sum{rank, memory + std::size_t{4100} * rank.index(),
            static_cast<std::byte*>(output.data())} {}

  [[nodiscard]] Registration register_input() {
    return manager.register_memory(sum.input, sum.message.bytes());
  }

  [[nodiscard]] Registration register_alone(bool is_virtual) {
    return is_virtual ? manager.register_virtual_memory(sum.input, 8)
                      : manager.register_memory_locally(sum.input, 8);
  }

  /// Whether a peer pushes anything to this rank during `call`, as it does with a staged input.
  bool is_pushed_to(const std::function<void()>& call) {
    const detail::Team& team = detail::Access::core(comm)->team();
    std::byte* section = team.section(team.rank, team.peer_of_step(0));
    std::fill_n(section, team.section_bytes, std::byte{0});
    sum.rank.barrier();
    call();
    const bool is_written = std::any_of(section, section + team.section_bytes,
                                        [](std::byte byte) { return byte != std::byte{0}; });
    sum.rank.barrier();
    return is_written;
  }
  bool sum_is_pushed() {
    return is_pushed_to([&] { EXPECT_TRUE(sum.run(comm)); });
  }

  /// Captures the sum. The host also runs it at once.
  void capture() {
    graph = streams->begin_capture({stream});
    captured_ = prepared<collective::AllReduce>(
        comm, {sum.input, sum.output, OwnSum::count, DataType::f32}, stream);
    sum.load();
    detail::Access::core(comm)->launch(captured_, captured_.launch, stream);
    streams->end_capture(graph);
    captured_.launch.registered_input.reset();  // Only the graph holds it now.
  }
  /// Runs the kernel with the captured parameters, as a graph does. Its blocks start in turn, and
  /// `between_blocks` runs once the first has.
  void replay(const std::function<void()>& between_blocks = [] {}) {
    sum.load();
    const detail::Team& team = captured_.team;
    const detail::Word before = detail::load_relaxed(&team.own->entry[detail::entry::counter]);
    std::vector<std::jthread> blocks;
    for (int index = 0; index < captured_.plan.grid; ++index) {
      blocks.emplace_back([&, index] {
        detail::HostBlockState state;
        captured_.launch.kernel.run_on_host({state, index, 0, 1, team.rank}, captured_,
                                            captured_.launch.key, nullptr, nullptr);
      });
      if (index != 0) continue;
      const auto stamp = static_cast<std::uint32_t>(before >> detail::sequence_shift);
      const detail::Packet* header = team.own->headers[stamp & 1][team.rank];
      while (!has_stamp(load_packet(header + detail::field::signature), stamp))
        std::this_thread::yield();
      between_blocks();
    }
    blocks.clear();
    comm.check();
    EXPECT_TRUE(sum.verify());
  }
  bool replay_is_pushed() {
    return is_pushed_to([&] { replay(); });
  }

  /// The eager calls so far have ended.
  void finish_calls() const { std::exchange(streams->kept, {}); }

  const Stream stream = SimulatedStreams::numbered(0);
  std::shared_ptr<SimulatedStreams> streams = std::make_shared<SimulatedStreams>();
  UserBuffersManager manager;
  Communicator comm;
  std::byte* memory;
  Region output;
  OwnSum sum;
  std::uint64_t graph = 0;

  Owner(const Owner&) = delete;
  Owner& operator=(const Owner&) = delete;
  ~Owner() {  // What the streams keep holds them in turn.
    streams->destroy_graph(graph);
    output.reset();
    (void)Communicator(std::move(comm));
    (void)UserBuffersManager(std::move(manager));
    while (!streams->kept.empty()) finish_calls();
  }

 private:
  detail::Prepared<collective::AllReduce> captured_{};
};

class Registered : public testing::Test {
 protected:
  static constexpr int ranks = 3;
  static constexpr int all_mappings = ranks * (ranks - 1);

  void run(const std::function<void(const Rank&, Owner&)>& scenario) {
    run_world({Backend::host, ranks}, [&](const Rank& rank) {
      Owner owner(rank, ipc);
      scenario(rank, owner);
      rank.barrier();
    });
    EXPECT_EQ(ipc->mappings, 0);
  }

  /// Every rank calls these.
  [[nodiscard]] int open_mappings(const Rank& rank) const {
    rank.barrier();
    const int open = ipc->mappings;
    rank.barrier();
    return open;
  }
  [[nodiscard]] int mappings_after_a_registration(const Rank& rank, Owner& owner) const {
    (void)owner.manager.register_memory(nullptr, 0);
    return open_mappings(rank);
  }

  std::shared_ptr<FakeIpc> ipc = std::make_shared<FakeIpc>();
};

TEST_F(Registered, EachRankRegistersAloneAndPeersUnmapAfterTheLastCall) {
  for (const bool is_virtual : {false, true}) {
    ipc->is_virtual = is_virtual;
    run([&](const Rank& rank, Owner& owner) {
      const Registration of_the_other_kind = owner.register_alone(!is_virtual);
      EXPECT_EQ(of_the_other_kind.mapped_bytes(), 0U);
      if (is_virtual) {
        EXPECT_EQ(owner.register_input().mapped_bytes(), 0U);
      }
      Registration registration;
      for (int turn = 0; turn < ranks; ++turn) {
        if (turn == rank.index()) {
          registration = owner.register_alone(is_virtual);
          EXPECT_EQ(registration.mapped_bytes(), room);
        }
        EXPECT_EQ(open_mappings(rank), (turn + 1) * (ranks - 1));
        EXPECT_TRUE(owner.sum.run(owner.comm));
      }
      EXPECT_FALSE(owner.sum_is_pushed());

      registration.reset();
      EXPECT_TRUE(owner.sum_is_pushed());
      owner.finish_calls();
      EXPECT_TRUE(eventually([&] { return ipc->mappings == 0; }));
    });
  }
}

TEST_F(Registered, ALocalAndACollectiveRegistrationShareOneMapping) {
  run([&](const Rank& rank, Owner& owner) {
    Registration local = owner.register_alone(false);
    Registration collective = owner.register_input();
    EXPECT_EQ(open_mappings(rank), all_mappings);
    local.reset();
    EXPECT_FALSE(owner.sum_is_pushed());
    collective.reset();
    owner.finish_calls();
    EXPECT_TRUE(eventually([&] { return ipc->mappings == 0; }));
  });
}

TEST_F(Registered, SleepAndRecoveryCloseEveryMappingAndRenewThoseOfMemoryThatIsStillThere) {
  for (const bool is_virtual : {false, true}) {
    ipc->is_virtual = is_virtual;
    run([&](const Rank& rank, Owner& owner) {
      const Registration registration =
          is_virtual ? owner.register_alone(true) : owner.register_input();
      rank.barrier();
      owner.capture();
      rank.barrier();
      owner.manager.recover(rank.bootstrap());
      EXPECT_FALSE(owner.replay_is_pushed());
      owner.manager.suspend();
      EXPECT_EQ(open_mappings(rank), 0);
      if (rank.is_last()) ipc->allocate(room, owner.memory);
      owner.manager.resume();
      EXPECT_EQ(open_mappings(rank), (ranks - 1) * (ranks - 1));
      EXPECT_EQ(owner.replay_is_pushed(), rank.index() == 1);  // It looks at the next rank.
    });
  }
}

TEST_F(Registered, VirtualMemoryThatOnePeerCannotMapStaysStaged) {
  ipc->is_virtual = true;
  ipc->refusals_left = 1;
  run([&](const Rank& rank, Owner& owner) {
    if (rank.index() == 0) {
      EXPECT_EQ(owner.manager.register_virtual_memory(owner.sum.input, 8).mapped_bytes(), 0U);
      EXPECT_TRUE(eventually([&] { return ipc->mappings == 0; }));
    }
    EXPECT_TRUE(owner.sum_is_pushed());
  });
}

TEST_F(Registered, VirtualMemoryThatPeersMapTooLateStaysStagedAndIsUnmapped) {
  ipc->is_virtual = true;
  ipc->is_stalled = true;
  run([&](const Rank& rank, Owner& owner) {
    if (rank.index() == 0) {
      const int before = ipc->refusals_left;  // Each import counts it down.
      EXPECT_EQ(owner.manager.register_virtual_memory(owner.sum.input, 8).mapped_bytes(), 0U);
      ipc->is_stalled = false;
      ipc->is_stalled.notify_all();
      EXPECT_TRUE(eventually([&] { return ipc->refusals_left == before - (ranks - 1); }));
      std::this_thread::sleep_for(50ms);
      EXPECT_TRUE(eventually([&] { return ipc->mappings == 0; }));
    }
    EXPECT_TRUE(owner.sum_is_pushed());
  });
}

TEST_F(Registered, MemoryIsReadInPlaceForAsLongAsAnyRegistrationLasts) {
  run([&](const Rank& rank, Owner& owner) {
    EXPECT_TRUE(owner.sum_is_pushed());
    Registration first = owner.register_input();
    Registration second = owner.manager.register_memory(owner.memory, 1);
    EXPECT_EQ(first.mapped_bytes(), room);
    first.reset();
    EXPECT_EQ(first.mapped_bytes(), 0U);
    EXPECT_FALSE(owner.sum_is_pushed());
    EXPECT_EQ(owner.manager.usage().staged_calls, 1U);

    owner.streams->enqueue(owner.stream);  // Nothing waits for it, so the next call stays queued.
    owner.sum.enqueue(owner.comm, owner.stream);
    second.reset();
    EXPECT_EQ(mappings_after_a_registration(rank, owner), all_mappings) << "a call is still queued";
    EXPECT_TRUE(owner.sum_is_pushed());
    owner.finish_calls();
    EXPECT_EQ(open_mappings(rank), all_mappings) << "closing would wait for the GPU";
    EXPECT_EQ(mappings_after_a_registration(rank, owner), 0);
  });
}

TEST_F(Registered, MappingsOfMemoryWhoseCallsHaveEndedCloseInTheVeryNextRegistration) {
  run([&](const Rank& rank, Owner& owner) {
    Registration registration = owner.register_input();
    EXPECT_FALSE(owner.sum_is_pushed());
    registration.reset();
    EXPECT_EQ(mappings_after_a_registration(rank, owner), 0);
  });
}

TEST_F(Registered, MemoryIsNeverWrittenByPeersAndRanksMayDiffer) {
  run([&](const Rank& rank, Owner& owner) {
    const Registration registration =
        owner.manager.register_memory(owner.memory, rank.is_last() ? 0 : room);
    EXPECT_EQ(registration.mapped_bytes(), rank.is_last() ? 0 : room);
    owner.sum.output = owner.sum.input;
    EXPECT_TRUE(owner.sum.run(owner.comm));

    NormCase one{{.rows = 100, .hidden = 1024, .type = DataType::bf16, .epsilon = 1}};
    for (const NormAlgorithm algorithm : norm_algorithms(rank)) {
      auto comm = algorithm.communicator(owner.manager);
      NormTrial trial(rank, owner.manager, one);
      EXPECT_TRUE(trial.run(comm));
      RmsNormArguments arguments = trial.arguments();
      const Bytes expected = rank.download(arguments.output, std::size_t{100} * 2048);
      trial.load();
      std::memcpy(owner.memory, arguments.input, expected.size());
      arguments.input = arguments.output = owner.memory;
      comm.all_reduce_rms_norm(arguments);
      EXPECT_TRUE(same_bytes(rank.download(owner.memory, expected.size()), expected));
    }
  });
}

TEST_F(Registered, NewMemoryAtARegisteredAddressIsNotReadThroughTheOldMapping) {
  run([&](const Rank& /*rank*/, Owner& owner) {
    const Registration stale = owner.register_input();
    EXPECT_FALSE(owner.sum_is_pushed());
    ipc->allocate(room, owner.memory);
    EXPECT_TRUE(owner.sum_is_pushed());
    owner.capture();
    EXPECT_TRUE(owner.replay_is_pushed());
    const Registration fresh = owner.register_input();
    EXPECT_FALSE(owner.sum_is_pushed());
  });
}

TEST_F(Registered, AGraphFollowsARegistrationThatComesAndGoesAfterItsCapture) {
  run([&](const Rank& rank, Owner& owner) {
    owner.capture();
    EXPECT_TRUE(owner.replay_is_pushed());
    EXPECT_TRUE(owner.sum_is_pushed());
    Registration registration = owner.manager.register_graph_inputs();
    EXPECT_EQ(registration.mapped_bytes(), room);
    EXPECT_FALSE(owner.replay_is_pushed());

    registration.reset();
    EXPECT_EQ(mappings_after_a_registration(rank, owner), all_mappings)
        << "a replay may be running";
    ipc->allocate(room, owner.memory);
    EXPECT_TRUE(owner.replay_is_pushed());
    EXPECT_EQ(owner.manager.register_graph_inputs().mapped_bytes(), 0U) << "it has been freed";
    owner.streams->destroy_graph(owner.graph);
    EXPECT_EQ(mappings_after_a_registration(rank, owner), 0);
  });
}

TEST_F(Registered, TheInputOfAGraphThatIsGoneIsNotRegisteredAgain) {
  run([&](const Rank& /*rank*/, Owner& owner) {
    owner.capture();
    const Registration old = owner.manager.register_graph_inputs();
    owner.streams->destroy_graph(owner.graph);
    EXPECT_EQ(owner.manager.register_graph_inputs().mapped_bytes(), 0U);
  });
}

TEST_F(Registered, BlocksOfOneReplayAgreeThoughTheRegistrationChangesBetweenTheirStarts) {
  run([&](const Rank& /*rank*/, Owner& owner) {
    owner.capture();
    Registration registration;
    owner.replay([&] { registration = owner.register_input(); });
    owner.replay([&] { registration.reset(); });
  });
}

TEST_F(Registered, MemoryThatOnePeerCannotMapIsMappedByNoneAndStillSumsRightly) {
  ipc->refusals_left = 1;
  run([&](const Rank& rank, Owner& owner) {
    const Registration registration = owner.register_input();
    EXPECT_EQ(open_mappings(rank), all_mappings - 2);
    EXPECT_TRUE(owner.sum.run(owner.comm));
    EXPECT_EQ(owner.manager.usage().staged_calls, registration.mapped_bytes() == 0 ? 1U : 0U);
  });
}

TEST_F(Registered, MappingsOutliveAFailureSinceALatePeerMayStillRead) {
  run_world({Backend::host, ranks}, [&](const Rank& rank) {
    Owner owner(rank, ipc);
    Registration registration = owner.register_input();
    rank.barrier();
    owner.comm.abort("a test");
    EXPECT_THROW(owner.comm.check(), Error);
    registration.reset();
    EXPECT_TRUE(fails([&] { (void)owner.register_input(); }, ErrorCode::invalid_state, {"a test"}));
    EXPECT_EQ(open_mappings(rank), all_mappings);
  });
}

TEST_F(Registered, AllocationsBeyondTheTableAreStagedAndRowsAreReused) {
  run([&](const Rank& rank, Owner& owner) {
    // Neighbours, in place of one allocation.
    constexpr std::size_t page = 4096;
    const std::size_t count = rank.is_last() ? detail::max_registered : 0;
    std::byte* pages = ipc->allocate((count + 1) * page);
    for (std::size_t i = 0; i <= count; ++i) ipc->allocate(page, pages + i * page);
    Registration most = owner.manager.register_memory(pages, count == 0 ? 0 : (count + 1) * page);
    EXPECT_EQ(most.mapped_bytes(), count * page);
    EXPECT_EQ(owner.register_input().mapped_bytes(), rank.is_last() ? 0 : room);
    most.reset();
    const Registration again = owner.register_input();
    EXPECT_FALSE(owner.sum_is_pushed());
  });
}

}  // namespace
}  // namespace ub::test
