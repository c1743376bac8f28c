#include <thread>

#include "support/pairwise.hpp"
#include "support/worlds.hpp"

namespace ub::test {
namespace {

bool poll_to_the_end(Communicator& comm, std::span<Request> requests) {
  const auto deadline = std::chrono::steady_clock::now() + 60s;
  while (std::ranges::any_of(requests, &Request::is_open)) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    if (!comm.poll(requests)) std::this_thread::yield();
  }
  return true;
}

/// Gives whether this is a GPU, which has to refuse all three calls.
bool refuses_on_gpu(const Rank& rank, Communicator& comm) {
  if (!rank.on_gpu()) return false;
  EXPECT_TRUE(fails([&] { comm.poll({}); }, ErrorCode::unsupported, {"host backend"}));
  EXPECT_TRUE(fails([&] { (void)comm.probe(0); }, ErrorCode::unsupported));
  EXPECT_TRUE(fails([&] { (void)comm.has_left(0); }, ErrorCode::unsupported));
  return true;
}

TEST_P(AnyWorld, PollingAloneEndsARingOfRequests) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    auto comm = sized_communicator(manager, rank.cramped_sizing());
    if (refuses_on_gpu(rank, comm)) return;
    const int me = rank.index();
    const int next = (me + 1) % rank.size();
    const int previous = (me + rank.size() - 1) % rank.size();
    std::vector<Parcel> parcels;
    for (const std::size_t count : {0, 1, 40'001, 513}) {
      const Message message{.count = count, .seed = count};
      parcels.emplace_back(rank, manager, previous, me, false, message, true);
      parcels.emplace_back(rank, manager, me, next, true, message, count % 2 == 0);
    }
    std::vector<Request> requests(parcels.size());
    std::ranges::transform(parcels, requests.begin(),
                           [&](const Parcel& parcel) { return parcel.open(comm); });
    EXPECT_TRUE(poll_to_the_end(comm, requests));
    for (const Parcel& parcel : parcels) EXPECT_TRUE(parcel.verify());
    EXPECT_FALSE(comm.poll({}));
  });
}

TEST_P(Pair, ProbeDescribesTheNextMessageUntilItsReceiveIsOpen) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    if (refuses_on_gpu(rank, comm)) return;
    EXPECT_TRUE(fails([&] { (void)comm.probe(2); }, ErrorCode::invalid_argument, {"the peer"}));
    EXPECT_FALSE(comm.probe(1 - rank.index()));
    rank.barrier();
    for (const std::size_t count : {std::size_t{0}, many, few}) {
      const CallOptions options{.tag = count + 7};
      std::vector<std::int32_t> values(count, rank.is_last() ? 0 : 5);
      if (!rank.is_last()) {
        comm.send(values.data(), count, DataType::i32, 1, {}, options);
        continue;
      }
      ASSERT_TRUE(eventually([&] { return comm.probe(0).has_value(); }));
      const Envelope envelope = comm.probe(0).value_or(Envelope{});
      EXPECT_EQ(envelope.count, count);
      EXPECT_EQ(envelope.type, DataType::i32);
      EXPECT_EQ(envelope.options.tag, options.tag);
      Request request = comm.irecv({values.data(), count, DataType::i32, 0, options});
      EXPECT_FALSE(comm.probe(0));
      EXPECT_TRUE(poll_to_the_end(comm, {&request, 1}));
      EXPECT_EQ(values, std::vector<std::int32_t>(count, 5));
    }
  });
}

TEST_P(Pair, PollingNamesAPeerThatHasLeftBeforeTheEnd) {
  run([](const Rank& rank) {
    std::optional manager = rank.manager();
    std::optional comm = Communicator(*manager);
    if (refuses_on_gpu(rank, *comm)) return;
    EXPECT_FALSE(comm->has_left(1 - rank.index()));
    rank.barrier();
    if (rank.is_last()) {
      comm.reset();
      manager.reset();
    } else {
      EXPECT_TRUE(eventually([&] { return comm->has_left(1); }));
      const Parcel parcel(rank, *manager, 1, 0, false, {.count = few});
      Request request = parcel.open(*comm);
      EXPECT_TRUE(fails([&] { comm->poll({&request, 1}); }, ErrorCode::peer_lost, {"rank 1"}));
    }
    rank.barrier();
  });
}

}  // namespace
}  // namespace ub::test
