#include "adapters/c_support.hpp"

namespace ub::test {
namespace {

ub_send_arguments to(int peer, const Guarded& buffer, const ub_call_options* options = nullptr) {
  return {sizeof(ub_send_arguments), buffer.data(), buffer.size() / 4, UB_F32, peer, options};
}

ub_recv_arguments from(int peer, const Guarded& buffer, const ub_call_options* options = nullptr) {
  return {sizeof(ub_recv_arguments), buffer.data(), buffer.size() / 4, UB_F32, peer, options};
}

TEST_P(Pair, AMessageFromCIsMatchedWithTheTagOfEitherForm) {
  run([](const Rank& rank) {
    CRank c(rank);
    auto options = sized<ub_call_options>();
    options.tag = 7;
    const Guarded data = rank.index() == 0 ? c.buffer({1, 2}) : c.buffer({0, 0});
    const Guarded answer = rank.index() == 0 ? c.buffer({0}) : c.buffer({3});
    if (rank.index() == 0) {
      ok(ub_send(c.comm, data.data(), 2, UB_F32, 1, c.stream, &options));
      ok(ub_recv(c.comm, answer.data(), 1, UB_F32, 1, c.stream, &options));
    } else {
      const ub_recv_arguments recv = from(0, data, &options);
      const ub_send_arguments send = to(0, answer, &options);
      ok(ub_send_recv(c.comm, nullptr, 0, &recv, 1, c.stream));
      ok(ub_send_recv(c.comm, &send, 1, nullptr, 0, c.stream));
    }
    EXPECT_TRUE(data.holds(floats({1, 2})));
    EXPECT_TRUE(answer.holds(floats({3})));
  });
}

TEST_P(Pair, ABatchFromCMayBeAnArrayOfNewerStructs) {
  run([](const Rank& rank) {
    CRank c(rank);
    const int peer = 1 - rank.index();
    const std::array inputs{c.buffer({1.0 + rank.index()}), c.buffer({10.0 + rank.index(), 20})};
    const std::array outputs{c.buffer({0}), c.buffer({0, 0})};
    struct Newer {
      ub_send_arguments known;
      uint64_t later;
    };
    std::array<Newer, 2> sends{{{to(peer, inputs[0]), 0}, {to(peer, inputs[1]), 1}}};
    for (Newer& send : sends) send.known.struct_size = sizeof send;
    const std::array recvs{from(peer, outputs[0]), from(peer, outputs[1])};
    const auto exchange = [&] {
      return ub_send_recv(c.comm, &sends[0].known, 2, recvs.data(), 2, c.stream);
    };
    EXPECT_TRUE(refused(exchange(), UB_ERROR_UNSUPPORTED, {"sends", "does not know"}));
    sends[1].later = 0;
    ok(exchange());
    EXPECT_TRUE(outputs[0].holds(floats({1.0 + peer})));
    EXPECT_TRUE(outputs[1].holds(floats({10.0 + peer, 20})));
  });
}

TEST_P(Pair, AWaitFromCClosesItsRequestsAndSkipsNullAndRepeatedHandles) {
  run([](const Rank& rank) {
    CRank c(rank);
    const int peer = 1 - rank.index();
    const Guarded input = c.buffer({1.0 + rank.index()});
    const Guarded output = c.buffer({0});
    const ub_send_arguments send = to(peer, input);
    const ub_recv_arguments recv = from(peer, output);
    ub_request* sending = nullptr;
    ub_request* receiving = nullptr;
    ok(ub_isend(c.comm, &send, c.stream, &sending));
    ok(ub_irecv(c.comm, &recv, c.stream, &receiving));
    ok(ub_wait(c.comm, nullptr, 0, c.stream));
    if (rank.is_last()) {  // It skips no message, so the ranks carry on.
      EXPECT_TRUE(refused(ub_wait(c.comm, nullptr, 1, c.stream), UB_ERROR_INVALID_ARGUMENT,
                          {"requests is NULL"}));
    }
    const std::array<ub_request*, 4> requests{sending, nullptr, receiving, sending};
    EXPECT_EQ(std::ranges::count(requests, 1, ub_request_is_open), 3);
    ok(ub_wait(c.comm, requests.data(), requests.size(), c.stream));
    EXPECT_EQ(std::ranges::count(requests, 1, ub_request_is_open), 0);
    EXPECT_TRUE(output.holds(floats({1.0 + peer})));
    for (ub_request* request : std::span(requests).first(3)) ub_request_destroy(request);
    ok(c.meet());
  });
}

TEST_P(Pair, ARequestFromCStaysOpenAfterARefusedWaitAndAbortsIfItIsThenDestroyed) {
  run([](const Rank& rank) {
    CRank c(rank);
    Communicator other(c.manager);
    const Guarded output = c.buffer({0});
    rank.barrier();
    if (rank.is_last()) {
      const ub_recv_arguments recv = from(0, output);
      ub_request* request = nullptr;
      ok(ub_irecv(c.comm, &recv, c.stream, &request));
      EXPECT_EQ(ub_wait(reinterpret_cast<ub_communicator*>(&other), &request, 1, c.stream),
                UB_ERROR_INVALID_ARGUMENT);
      EXPECT_EQ(ub_request_is_open(request), 1);
      ok(ub_communicator_check(c.comm));
      ub_request_destroy(request);
    }
    EXPECT_TRUE(eventually([&] { return ub_communicator_check(c.comm) == UB_ERROR_ABORTED; }));
    EXPECT_EQ(ub_last_error_rank(), 1);
    rank.barrier();
  });
}

TEST_P(Pair, ABadMessageFromCCountsAsARefusal) {
  run([](const Rank& rank) {
    const std::array<ub_recv_arguments, 2> recvs{sized<ub_recv_arguments>(), {}};
    expect_counted_refusal(
        rank, [](const CRank& c) { return ub_send_recv(c.comm, nullptr, 1, nullptr, 0, c.stream); },
        "sends is NULL");
    expect_counted_refusal(
        rank,
        [&](const CRank& c) { return ub_send_recv(c.comm, nullptr, 0, recvs.data(), 2, c.stream); },
        "struct_size of recvs[1] is 0");
    expect_counted_refusal(
        rank,
        [&](const CRank& c) {
          return ub_send_recv(c.comm, nullptr, 0, recvs.data(), SIZE_MAX, c.stream);
        },
        "at most 1024");
    expect_counted_refusal(
        rank, [&](const CRank& c) { return ub_irecv(c.comm, recvs.data(), c.stream, nullptr); },
        "request is NULL");
  });
}

}  // namespace
}  // namespace ub::test
