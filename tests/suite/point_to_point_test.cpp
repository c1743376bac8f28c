#include "support/pairwise.hpp"
#include "support/worlds.hpp"

namespace ub::test {
namespace {

/// Makes this rank's ends of messages.
struct Post {
  const Rank& rank;
  UserBuffersManager& manager;

  [[nodiscard]] Parcel to(int peer, std::size_t count, std::uint64_t seed = 0,
                          bool outside = true) const {
    return {rank, manager, rank.index(), peer, true, {.count = count, .seed = seed}, outside};
  }
  [[nodiscard]] Parcel from(int peer, std::size_t count, std::uint64_t seed = 0,
                            bool outside = true) const {
    return {rank, manager, peer, rank.index(), false, {.count = count, .seed = seed}, outside};
  }
};

void run_batch(const Rank& rank, Communicator& comm, const std::vector<Parcel>& parcels) {
  enqueue_batch(rank, comm, parcels);
  comm.synchronize(rank.stream());
  for (const Parcel& parcel : parcels) EXPECT_TRUE(parcel.verify());
}

void run_alone(const Rank& rank, Communicator& comm, const Parcel& parcel) {
  parcel.enqueue(comm);
  comm.synchronize(rank.stream());
  EXPECT_TRUE(parcel.verify());
}

TEST_P(AnyWorld, ARingOfSendsWorksAtAnySizeAndAlignmentFromAnyMemory) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    auto comm = sized_communicator(manager, rank.cramped_sizing());
    const int me = rank.index();
    std::uint64_t variety = 0;
    for (const std::size_t count : {0, 1, 7, 513, 1537, 2688, 2689, 40'001}) {
      for (const bool outside : {false, true}) {
        const Message message{count, DataType::u8, ReduceOp::sum, ++variety};
        run_batch(rank, comm,
                  {{rank, manager, me, (me + 1) % rank.size(), true, message, outside, variety % 3},
                   {rank, manager, (me + rank.size() - 1) % rank.size(), me, false, message,
                    me % 2 == 0, variety % 5}});
      }
    }
  });
}

TEST_P(Peers, OnlyTheTwoRanksTakePartAndCollectivesGoOnAfterwards) {
  run([](const Rank& rank) {
    auto manager = rank.manager(16 << 20);
    Communicator comm(manager);
    const Post post{rank, manager};
    for (const bool outside : {false, true}) {
      for (const std::size_t count : {few, 4 * many}) {
        if (rank.index() == 0)
          run_alone(rank, comm, post.to(rank.size() - 1, count, count, outside));
        if (rank.is_last()) run_alone(rank, comm, post.from(0, count, count));
      }
      EXPECT_TRUE(Trial(rank, manager, {few}).run(comm));
    }
  });
}

TEST_P(Trio, PeersAdvanceOnTheirOwnEvenWithOneBlock) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    auto comm = sized_communicator(manager, rank.cramped_sizing(), {.max_blocks = 1});
    const Post post{rank, manager};
    const std::size_t count = 2 * rank.cramped_sizing().fifo_bytes;  // Four times the largest FIFO.
    if (rank.index() == 0) {
      run_alone(rank, comm, post.to(2, count));
      run_alone(rank, comm, post.to(1, 1));
    } else if (rank.index() == 1) {
      run_alone(rank, comm, post.from(0, 1));
      run_alone(rank, comm, post.to(2, count));
    } else {
      run_batch(rank, comm,
                {post.from(1, count), post.from(0, count), post.from(2, count), post.to(2, count)});
    }
  });
}

TEST_P(Pair, ALongBatchKeepsEachDirectionInOrderAndAdvancesBoth) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    auto comm = sized_communicator(manager, rank.cramped_sizing());
    const Post post{rank, manager};
    std::vector<Parcel> parcels;
    // Rank 1 answers only once it has had all 100, so rank 0's receive must hold up none of them.
    if (rank.index() == 0) parcels.push_back(post.from(1, few));
    for (std::size_t i = 0; i < 100; ++i) {
      const std::size_t count = i % 7 * 600;
      if (rank.index() == 0) parcels.push_back(post.to(1, count, i, i % 3 != 0));
      if (rank.index() == 1) run_alone(rank, comm, post.from(0, count, i));
    }
    if (rank.index() == 1) parcels.push_back(post.to(0, few));
    run_batch(rank, comm, parcels);
  });
}

TEST_P(Peers, RequestsInAnyOrderAndSizeCannotDeadlock) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    auto comm = sized_communicator(manager, rank.cramped_sizing());
    const Post post{rank, manager};
    for (const std::size_t count : {std::size_t{1}, 30 * few}) {
      for (const int first : {0, 1}) {
        const std::array parcels{
            post.to((rank.index() + 1) % rank.size(), count, first, first == 0),
            post.from((rank.index() + rank.size() - 1) % rank.size(), count, first)};
        Request earlier = parcels[first].open(comm);
        Request later = parcels[1 - first].open(comm);
        // They neither wait for a collective nor hold one up.
        EXPECT_TRUE(AllToAll(rank, manager, {few}, {.input_outside = true}).run(comm));
        comm.wait(earlier, rank.stream());
        EXPECT_FALSE(earlier.is_open());
        EXPECT_TRUE(later.is_open());
        comm.wait(later, rank.stream());
        comm.synchronize(rank.stream());
        for (const Parcel& parcel : parcels) EXPECT_TRUE(parcel.verify());
      }
    }
  });
}

// Each rank's first wait needs its neighbour to serve, in every block, a request that it does not
// wait for. So no block may end before the others have what they wait for.
TEST_P(Peers, EveryBlockServesOpenRequestsForAsLongAsAnyBlockWaits) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    auto comm = sized_communicator(manager, rank.cramped_sizing(), {.timeout = 10s});
    const Post post{rank, manager};
    const Parcel sent = post.to((rank.index() + 1) % rank.size(), 10 * few);
    const Parcel received = post.from((rank.index() + rank.size() - 1) % rank.size(), 10 * few);
    for (int round = 0; round < 100; ++round) {
      std::array requests{sent.open(comm), received.open(comm)};
      for (Request& request : requests) comm.wait(request, rank.stream());
    }
    EXPECT_TRUE(received.verify());
  });
}

TEST_P(Pair, ARequestThatIsNotAwaitedHoldsNothingUpAndResumesWhereItWas) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    auto comm = sized_communicator(manager, rank.cramped_sizing());
    const Post post{rank, manager};
    if (rank.index() == 0) {
      const std::array parcels{post.to(1, 1, 1), post.to(1, 50 * few, 2, false),
                               post.to(1, few, 3)};
      std::array requests{parcels[0].open(comm), parcels[1].open(comm), parcels[2].open(comm)};
      // Each of these pushes what there is credit for.
      for (std::uint64_t seed = 0; seed < 4; ++seed) run_alone(rank, comm, post.from(1, 5, seed));
      comm.wait(requests[2], rank.stream());  // It covers the earlier two.
      comm.wait(requests, rank.stream());
      comm.synchronize(rank.stream());
    } else {
      run_alone(rank, comm, post.to(0, 5, 0));
      const std::array parcels{post.from(0, 1, 1), post.from(0, 50 * few, 2), post.from(0, few, 3)};
      std::array requests{parcels[0].open(comm), parcels[1].open(comm), parcels[2].open(comm)};
      for (std::uint64_t seed = 1; seed < 4; ++seed) run_alone(rank, comm, post.to(0, 5, seed));
      for (std::size_t i = 0; i < parcels.size(); ++i) {
        comm.wait(requests[i], rank.stream());
        EXPECT_TRUE(parcels[i].verify());
      }
    }
  });
}

TEST_P(Peers, BufferedSendsEndBeforeTheirReceivesAndLaterMessagesKeepTheirOrder) {
  run([](const Rank& rank) {
    auto manager = rank.manager(16 << 20);
    auto comm = sized_communicator(manager, rank.cramped_sizing(), {.buffer_sends = true});
    const Post post{rank, manager};
    const int next = (rank.index() + 1) % rank.size();
    const int previous = (rank.index() + rank.size() - 1) % rank.size();
    for (std::uint64_t seed = 0; seed < 6; ++seed) {
      const std::array<std::size_t, 3> counts{seed % 3, 5, 9};
      for (const std::size_t count : counts)
        run_alone(rank, comm, post.to(next, count, seed + count, seed % 2 == 0));
      rank.barrier();
      std::vector<Parcel> rest{post.to(next, many, seed, seed < 3)};
      for (const std::size_t count : counts)
        rest.push_back(post.from(previous, count, seed + count));
      rest.push_back(post.from(previous, many, seed));
      run_batch(rank, comm, rest);
    }
  });
}

TEST_P(Pair, ABufferedSendThatItsReceiveDisagreesWithFailsTheSendersNextCall) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager, {.buffer_sends = true});
    const Post post{rank, manager};
    if (rank.index() == 0) run_alone(rank, comm, post.to(1, 3));
    rank.barrier();
    const Parcel parcel = post.from(1 - rank.index(), 4);
    const auto call = [&] {
      parcel.enqueue(comm);
      comm.synchronize(rank.stream());
    };
    EXPECT_TRUE(fails(call, ErrorCode::mismatch, {"count", "3", "4"}));
    rank.barrier();
  });
}

TEST_P(Trio, ASendAndAReceiveThatDisagreeAreAMismatchOnBoth) {
  struct Case {
    std::function<void(Send&)> change;
    std::string field, sent, expected;
  };
  const std::vector<Case> cases{
      {[](Send& send) { send.count = 3; }, "count", "3", "4"},
      {[](Send& send) { send.count = 0; }, "count", "0", "4"},
      {[](Send& send) { send.count = many; }, "count", "300007", "4"},
      {[](Send& send) { send.type = DataType::i32; }, "type", "i32", "f32"},
      {[](Send& send) { send.options.tag = 9; }, "tag", "9", "0"},
  };
  run([&](const Rank& rank) {
    for (bool outside = false; const Case& one : cases) {
      auto manager = rank.manager();
      auto comm = sized_communicator(manager, rank.cramped_sizing());
      const Post post{rank, manager};
      const Parcel parcel =
          rank.index() == 0 ? post.to(1, many, 0, outside = !outside) : post.from(0, 4);
      Send send = parcel.send();
      send.count = 4;
      one.change(send);
      const auto call = [&] {
        // Rank 2 waits for a message that never comes, and must not wait out the time-out.
        rank.index() == 0 ? comm.send_recv({&send, 1}, {}, rank.stream()) : parcel.enqueue(comm);
        comm.synchronize(rank.stream());
      };
      rank.barrier();
      EXPECT_TRUE(fails(call, ErrorCode::mismatch,
                        {"rank 0 sends to rank 1", "the " + one.field, "rank 0 has " + one.sent,
                         "rank 1 has " + one.expected}));
      EXPECT_TRUE(rank.index() != 1 || parcel.is_nan());
    }
  });
}

TEST_P(Trio, APeerThatStallsOrLeavesIsNamedAndAnIdleOneIsNot) {
  run([](const Rank& rank) {
    for (const ErrorCode code : {ErrorCode::timeout, ErrorCode::peer_lost}) {
      for (const bool sends : {false, true}) {
        auto manager = rank.manager();
        std::optional comm =
            Communicator(manager, {.timeout = code == ErrorCode::timeout ? 400ms : 30s});
        const Post post{rank, manager};
        const Parcel parcel = sends ? post.to(2, few) : post.from(2, few);
        rank.barrier();
        if (rank.index() == 2 && code == ErrorCode::peer_lost) comm.reset();
        if (rank.index() == 1) {
          const auto error = error_from([&] { run_alone(rank, *comm, parcel); });
          EXPECT_TRUE(error && error->code() == code && error->rank() == 2);
          EXPECT_TRUE(contains(error ? error->what() : "",
                               {"rank 2", sends ? "to receive," : "to send,",
                                "a message before call 1, sendrecv(count 1000, f32"}));
          EXPECT_TRUE(sends || parcel.is_nan());
        }
        rank.barrier();
      }
    }
  });
}

TEST_P(Pair, AReceiverThatLeavesAtOnceDoesNotFailItsSender) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    const Post post{rank, manager};
    for (int round = 0; round < 4; ++round) {
      Communicator comm(manager);
      if (rank.is_last()) rank.delay(30ms);  // So that the sender has long been waiting.
      run_alone(rank, comm, rank.is_last() ? post.from(0, few) : post.to(1, few));
    }
  });
}

TEST_P(Pair, ARefusedSendIsNeverMatchedWithTheNext) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const Post post{rank, manager};
    const Parcel parcel = rank.is_last() ? post.from(0, few) : post.to(1, few);
    if (!rank.is_last()) {
      EXPECT_TRUE(fails([&] { comm.send(nullptr, few, DataType::f32, 1, rank.stream()); },
                        ErrorCode::invalid_argument, {"null"}));
    }
    EXPECT_TRUE(fails([&] { run_alone(rank, comm, parcel); }, ErrorCode::mismatch,
                      {"rank 0 refused", "null"}));
  });
}

// The large message is under way before the refusal. The last is opened before the refusal by its
// receiver, and after it by its sender.
TEST_P(Pair, ACallThatBothRefuseLeavesOpenRequestsAlone) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm = sized_communicator(manager, rank.cramped_sizing());
    const Post post{rank, manager};
    const int peer = 1 - rank.index();
    const auto refuse = [&] { comm.refuse("a bad request", rank.stream()); };
    const Parcel large = rank.is_last() ? post.from(0, many) : post.to(1, many);
    const Parcel back = rank.is_last() ? post.to(peer, few) : post.from(peer, few);
    const Parcel last = rank.is_last() ? post.from(0, few) : post.to(1, few);

    std::array<Request, 2> requests;
    if (!rank.is_last()) requests[0] = large.open(comm);
    back.enqueue(comm);
    if (rank.is_last()) requests = {large.open(comm), last.open(comm)};
    refuse();
    if (!rank.is_last()) requests[1] = last.open(comm);
    comm.wait(requests, rank.stream());
    comm.synchronize(rank.stream());
    EXPECT_TRUE(large.verify());
    EXPECT_TRUE(last.verify());
  });
}

TEST_P(Pair, ACallThatBothRefuseDoesNotHideThatOneRefusedASend) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const Post post{rank, manager};
    const Parcel parcel = rank.is_last() ? post.from(0, few) : post.to(1, few);
    if (!rank.is_last()) comm.refuse("the send before", rank.stream());
    Request request = parcel.open(comm);
    comm.refuse("a bad request", rank.stream());
    const auto wait = [&] {
      comm.wait(request, rank.stream());
      comm.synchronize(rank.stream());
    };
    EXPECT_TRUE(fails(wait, ErrorCode::mismatch, {"rank 0 refused"}));
  });
}

TEST_P(Pair, BadSendsAndReceivesAreRefusedAndChangeNothing) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    Communicator other(manager);
    const Post post{rank, manager};
    const int peer = 1 - rank.index();
    const std::vector parcels{post.to(peer, few), post.from(peer, few)};
    const auto refused = [&](const std::vector<Send>& sends, const std::vector<Recv>& recvs,
                             std::initializer_list<std::string> words) {
      return fails([&] { comm.send_recv(sends, recvs, rank.stream()); },
                   ErrorCode::invalid_argument, words);
    };
    const Send send = parcels[0].send();
    const Recv recv = parcels[1].recv();
    EXPECT_TRUE(refused({{send.data, 1, send.type, 2}}, {}, {"the peer 2"}));
    EXPECT_TRUE(refused({send}, {{recv.data, 1, recv.type, -1}}, {"the peer -1"}));
    EXPECT_TRUE(refused({{send.data, 1, send.type, peer, {.op = ReduceOp::max}}}, {}, {"op max"}));
    EXPECT_TRUE(refused({{send.data, 3, DataType::f4_e2m1, peer}}, {}, {"share bytes"}));
    EXPECT_TRUE(refused({{recv.data, 1, send.type, peer}}, {recv}, {"overlap"}));
    EXPECT_TRUE(refused({}, {recv, recv}, {"overlap"}));
    EXPECT_TRUE(
        refused({send, {send.data, 1, send.type, rank.index()}}, {}, {"1 sends to itself and 0"}));
    EXPECT_TRUE(refused(std::vector(max_open_transfers + 1, send), {}, {"the limit is 1024"}));

    std::array requests{parcels[0].open(comm), parcels[1].open(comm)};
    EXPECT_TRUE(fails([&] { other.wait(requests, rank.stream()); }, ErrorCode::invalid_argument,
                      {"another communicator's"}));
    comm.wait(requests, rank.stream());
    comm.synchronize(rank.stream());
    EXPECT_TRUE(parcels[1].verify());
  });
}

TEST_P(Pair, DroppingAnOpenRequestAbortsEveryRank) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const Post post{rank, manager};
    const Parcel parcel = rank.is_last() ? post.from(0, few) : post.to(1, few);
    rank.barrier();
    if (!rank.is_last()) (void)parcel.open(comm);
    EXPECT_TRUE(fails([&] { run_alone(rank, comm, parcel); }, ErrorCode::aborted,
                      {"rank 0", "dropped a request"}));
  });
}

TEST_P(GpuPeers, SendsAndRequestsReplayFromAGraphBetweenEagerOnes) {
  run([](const Rank& rank) {
    auto manager = rank.manager(16 << 20);
    Communicator comm(manager);
    const Post post{rank, manager};
    const int next = (rank.index() + 1) % rank.size();
    const int before = (rank.index() + rank.size() - 1) % rank.size();
    std::vector<Parcel> batch;  // Too many for a kernel's parameters.
    for (std::size_t i = 0; i < 20; ++i)
      batch.insert(batch.end(),
                   {post.to(next, i * few, 0, i % 2 == 0), post.from(before, i * few)});
    std::vector opened{post.from(before, many), post.to(next, many)};
    const gpu::Graph graph = gpu::capture(rank.stream(), [&] {
      enqueue_batch(rank, comm, batch);
      std::array requests{opened[0].open(comm), opened[1].open(comm)};
      for (Request& request : requests) comm.wait(request, rank.stream());
    });
    for (std::uint64_t round = 0; round < 6; ++round) {
      for (Parcel& parcel : batch) parcel.load(round);
      for (Parcel& parcel : opened) parcel.load(round);
      graph(rank.stream());
      run_batch(rank, comm, {post.to(next, few), post.from(before, few)});
      for (const Parcel& parcel : batch) EXPECT_TRUE(parcel.verify());
      EXPECT_TRUE(opened[0].verify());
    }
  });
}

TEST_P(GpuPeers, AReplayNeverTakesTheTurnOfAnEagerRequest) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const Post post{rank, manager};
    const Parcel eager = rank.index() == 0 ? post.to(1, few, 1) : post.from(0, few, 1);
    const Parcel captured = rank.index() == 0 ? post.to(1, few, 2) : post.from(0, few, 2);
    gpu::Graph graph;
    if (rank.index() < 2) graph = gpu::capture(rank.stream(), [&] { captured.enqueue(comm); });
    rank.barrier();  // Rank 1 needs no peer to fail the communicator.
    if (rank.index() > 1) return rank.barrier();
    const auto calls = [&] {
      Request request = eager.open(comm);
      if (rank.index() == 0) comm.wait(request, rank.stream());
      graph(rank.stream());
      comm.synchronize(rank.stream());
    };
    EXPECT_TRUE(fails(calls, ErrorCode::invalid_state, {"rank 1", "open requests"}));
    EXPECT_TRUE(rank.index() == 0 || captured.is_nan());
    rank.barrier();
  });
}

}  // namespace
}  // namespace ub::test
