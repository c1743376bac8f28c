// Registering the caller's memory. Peers map it only on CUDA, and only under mpirun.

#include <thread>

#include "base/identity.hpp"
#include "manager/access.hpp"
#include "manager/manager_core.hpp"
#include "support/fake_ipc_manager.hpp"
#include "support/own_sum.hpp"

namespace ub::test {
namespace {

constexpr std::size_t room = OwnSum::room;

bool peers_can_map(const Rank& rank, UserBuffersManager& manager) {
  const auto processes =
      detail::Access::core(manager)->group().gather("a test", detail::process_identity);
  return rank.world().maps_all_heaps() && processes[0] != processes[1];
}

TEST_P(AnyWorld, MemoryThatCannotBeExportedIsAcceptedAndSumsRightly) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const Region region = manager.allocate(room, rank.stream());
    EXPECT_EQ(manager.register_memory(region.data(), room).mapped_bytes(), 0U);
    EXPECT_EQ(manager.register_memory(nullptr, 0).mapped_bytes(), 0U);
    EXPECT_EQ(manager.register_graph_inputs().mapped_bytes(), 0U);

    // From the stream-ordered allocator, on CUDA.
    const Region pooled =
        manager.allocate(2 * room, rank.stream(), {.when_full = WhenFull::ordinary});
    comm.synchronize(rank.stream());
    auto* data = static_cast<std::byte*>(pooled.data());
    const Registration registration = manager.register_memory(data, room);
    EXPECT_EQ(registration.mapped_bytes(), 0U);
    EXPECT_TRUE((OwnSum{rank, data, data}.run(comm)));
  });
}

TEST_P(Peers, OneRanksBadRangeFailsTheRegistrationOnAllAndLeavesTheManagerUsable) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    EXPECT_TRUE(fails([&] { (void)manager.register_memory(nullptr, rank.is_last() ? 8 : 0); },
                      ErrorCode::invalid_argument, {"the memory to register is null"}));
    Communicator comm(manager);
    EXPECT_TRUE(Trial(rank, manager, {few}).run(comm));
  });
}

TEST_P(Peers, RanksMayRegisterDifferentNumbersOfRangesAndEveryRangeIsChecked) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    const Region region = manager.allocate(256, rank.stream());
    const auto* data = static_cast<const std::byte*>(region.data());
    std::vector ranges(rank.index(), std::span(data, 256));
    EXPECT_EQ(manager.register_memory(ranges).mapped_bytes(), 0U);

    if (rank.is_last()) ranges.emplace_back(data, 257);
    EXPECT_TRUE(fails([&] { (void)manager.register_memory(ranges); }, ErrorCode::invalid_argument,
                      {last_rank(rank), "runs past its region"}));
  });
}

TEST_P(Peers, OneRanksRefusalFailsTheRegistrationOnAllAndLeavesThemInStep) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    const auto register_or_refuse = [&](ErrorCode code) {
      if (rank.is_last()) manager.refuse_setup(code, "my reason");
      (void)manager.register_graph_inputs();
    };
    EXPECT_TRUE(fails([&] { register_or_refuse(ErrorCode::unsupported); }, ErrorCode::unsupported,
                      {last_rank(rank), "my reason"}));
    EXPECT_TRUE(fails([&] { register_or_refuse(static_cast<ErrorCode>(0)); },
                      ErrorCode::invalid_argument, {"my reason"}));
    EXPECT_NO_THROW((void)manager.register_graph_inputs());
  });
}

TEST(SeveralRanges, AnAllocationThatHoldsMoreThanOneCountsOnce) {
  const auto ipc = std::make_shared<FakeIpc>();
  with_two_managers(ipc, [&](UserBuffersManager& manager, const std::function<void()>& barrier) {
    const std::byte* first = ipc->allocate(room);
    const std::byte* second = ipc->allocate(2 * room);
    std::vector ranges{std::span(first, 8), std::span(second, 8), std::span(first + 8, 8)};
    if (manager.rank() == 1) ranges.clear();
    const Registration registration = manager.register_memory(ranges);
    EXPECT_EQ(registration.mapped_bytes(), ranges.empty() ? 0 : 3 * room);
    EXPECT_EQ(ipc->mappings, 2);
    barrier();
  });
}

TEST_P(GpuPeers, RegisteredMemoryIsReadInPlaceAndItsReusedAddressIsNot) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const bool is_mapped = peers_can_map(rank, manager);
    const Region output = manager.allocate(room, rank.stream());
    OwnSum sum{rank, static_cast<std::byte*>(gpu::allocate(room)),
               static_cast<std::byte*>(output.data())};
    Registration registration = manager.register_memory(sum.input, room);
    EXPECT_EQ(registration.mapped_bytes(), is_mapped ? room : 0);
    EXPECT_TRUE(sum.run(comm));
    if (!is_mapped) return;
    EXPECT_EQ(manager.usage().staged_calls, 0U);

    rank.barrier();
    gpu::free(sum.input);
    sum.input = static_cast<std::byte*>(gpu::allocate(room));  // Most likely at the same address.
    rank.barrier();
    EXPECT_TRUE(sum.run(comm));
    EXPECT_EQ(manager.usage().staged_calls, 1U);

    registration.reset();
    registration = manager.register_memory(sum.input, room);
    EXPECT_EQ(registration.mapped_bytes(), room);
    EXPECT_TRUE(sum.run(comm));
  });
}

TEST_P(GpuPeers, VirtualMemoryIsRegisteredWhileThePeersKernelsWaitAndItsReusedAddressIsStaged) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager, {.timeout = 10s});
    detail::MemoryDriver& driver = *detail::Access::core(manager)->driver().memory;
    detail::MemoryPointer memory = driver.create_shared(room);
    const Region output = manager.allocate(room, rank.stream());
    OwnSum sum{rank, memory->data(), static_cast<std::byte*>(output.data())};
    const std::size_t mapped = rank.world().maps_all_heaps() ? room : 0;

    if (!rank.is_last()) comm.barrier(rank.stream());
    rank.barrier();
    const Registration registration = manager.register_virtual_memory(sum.input, room);
    EXPECT_EQ(registration.mapped_bytes(), mapped);
    if (rank.is_last()) comm.barrier(rank.stream());
    EXPECT_TRUE(sum.run(comm));
    if (mapped == 0) return;
    EXPECT_EQ(manager.usage().staged_calls, 0U);

    memory.reset();
    finish_freeing();
    memory = driver.create_shared(room);  // Most likely at the same address.
    sum.input = memory->data();
    EXPECT_TRUE(sum.run(comm));
    EXPECT_EQ(manager.usage().staged_calls, 1U);
  });
}

TEST_P(GpuPeers, OneRankRegistersMemoryFromCudaMallocWhileThePeersKernelsWait) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager, {.timeout = 10s});
    const std::size_t mapped = peers_can_map(rank, manager) ? room : 0;
    const Region output = manager.allocate(room, rank.stream());
    OwnSum sum{rank, static_cast<std::byte*>(gpu::allocate(room)),
               static_cast<std::byte*>(output.data())};

    if (!rank.is_last()) comm.barrier(rank.stream());
    rank.barrier();
    Registration registration;
    if (rank.is_last()) {
      registration = manager.register_memory_locally(sum.input, room);
      EXPECT_EQ(registration.mapped_bytes(), mapped);
      comm.barrier(rank.stream());
    }
    EXPECT_TRUE(sum.run(comm));
    if (rank.is_last() && mapped != 0) {
      EXPECT_EQ(manager.usage().staged_calls, 0U);
    }
    registration.reset();
    EXPECT_TRUE(sum.run(comm));
  });
}

TEST_P(GpuPeers, EndingARegistrationHoldsUpNoCallWhileAKernelWaits) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator waiting(manager, {.timeout = 5s});
    Communicator other(manager, {.timeout = 5s});
    Registration registration = manager.register_memory(gpu::allocate(room), room);
    if (!rank.is_last()) waiting.barrier(rank.stream(1));
    rank.barrier();
    if (rank.is_last()) registration.reset();
    std::this_thread::sleep_for(200ms);
    other.barrier(rank.stream());
    other.synchronize(rank.stream());
    if (rank.is_last()) waiting.barrier(rank.stream(1));
    waiting.synchronize(rank.stream(1));
    EXPECT_TRUE(Trial(rank, manager, {few}).run(other));
  });
}

TEST_P(GpuPeers, AGraphIsRightBeforeDuringAndAfterTheRegistrationOfItsInputs) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const bool is_mapped = peers_can_map(rank, manager);
    auto* data = static_cast<std::byte*>(gpu::allocate(room)) + std::size_t{256} * rank.index();
    OwnSum sum{rank, data, data};
    const gpu::Graph graph = gpu::capture(rank.stream(), [&] { sum.enqueue(comm, rank.stream()); });
    const auto replay = [&](const std::function<void()>& while_it_is_queued) {
      sum.load();
      graph(rank.stream());
      while_it_is_queued();
      comm.synchronize(rank.stream());
      EXPECT_TRUE(sum.verify());
    };
    Registration registration;
    replay([] {});
    replay([&] { registration = manager.register_graph_inputs(); });
    EXPECT_EQ(registration.mapped_bytes(), is_mapped ? room : 0);
    replay([] {});
    replay([&] { registration.reset(); });
    replay([] {});
  });
}

}  // namespace
}  // namespace ub::test
