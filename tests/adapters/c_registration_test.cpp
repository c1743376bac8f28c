#include <userbuffers/userbuffers.h>

#include "support/fake_ipc_manager.hpp"
#include "support/own_sum.hpp"

namespace ub::test {
namespace {

ub_manager* in_c(UserBuffersManager& manager) { return reinterpret_cast<ub_manager*>(&manager); }

TEST_P(Pair, TheCInterfacesRegistrationsOfTheHeapMapNothingAndMayOutliveTheirManager) {
  run([](const Rank& rank) {
    ub_registration* of_range = nullptr;
    ub_registration* of_graphs = nullptr;
    {
      auto manager = rank.manager();
      Communicator comm(manager);
      const Region region = manager.allocate(OwnSum::room, rank.stream());
      auto* data = static_cast<std::byte*>(region.data());
      EXPECT_EQ(ub_register_memory(in_c(manager), data, OwnSum::room, &of_range), UB_SUCCESS);
      EXPECT_EQ(ub_register_graph_inputs(in_c(manager), &of_graphs), UB_SUCCESS);
      EXPECT_TRUE((OwnSum{rank, data, data}.run(comm)));
    }
    for (ub_registration* registration : {of_range, of_graphs}) {
      EXPECT_NE(registration, nullptr);
      EXPECT_EQ(ub_registration_mapped_bytes(registration), 0U);
      ub_registration_destroy(registration);
    }
  });
}

TEST_P(Pair, OneRanksBadArgumentFailsARegistrationFromCOnAllAndLeavesTheOutputAlone) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    const auto expect_refusal = [](ub_status status, const std::string& cause) {
      EXPECT_EQ(status, UB_ERROR_INVALID_ARGUMENT);
      EXPECT_TRUE(contains(ub_last_error(), {cause}));
      EXPECT_EQ(ub_last_error_rank(), 1);
    };
    ub_registration* registration = nullptr;
    ub_registration** output = rank.is_last() ? nullptr : &registration;
    expect_refusal(ub_register_memory(in_c(manager), nullptr, 0, output), "registration is NULL");
    expect_refusal(ub_register_graph_inputs(in_c(manager), output), "registration is NULL");
    const size_t bytes = rank.is_last() ? 8 : 0;
    expect_refusal(ub_register_memory(in_c(manager), nullptr, bytes, &registration),
                   "the memory to register is null");
    EXPECT_EQ(registration, nullptr);

    EXPECT_EQ(ub_register_memory(in_c(manager), nullptr, 0, &registration), UB_SUCCESS);
    ub_registration_destroy(registration);
  });
}

TEST(CRegistration, PeersHaveTheAllocationMappedUntilTheRegistrationAfterItsEnd) {
  const auto ipc = std::make_shared<FakeIpc>();
  with_two_managers(ipc, [&](UserBuffersManager& manager, const std::function<void()>& barrier) {
    const std::byte* data = ipc->allocate(OwnSum::room);
    ub_registration* registration = nullptr;
    EXPECT_EQ(ub_register_memory(in_c(manager), data + 8, 8, &registration), UB_SUCCESS);
    EXPECT_EQ(ub_registration_mapped_bytes(registration), OwnSum::room);
    EXPECT_EQ(ipc->mappings, 2);
    barrier();
    ub_registration_destroy(registration);
    EXPECT_EQ(ub_register_memory(in_c(manager), nullptr, 0, &registration), UB_SUCCESS);
    EXPECT_EQ(ipc->mappings, 0);
    ub_registration_destroy(registration);
  });
}

TEST(CRegistration, ALocalOneWaitsForNoCallOfAPeerEvenWhenItIsRefused) {
  for (const bool is_virtual : {false, true}) {
    const auto ipc = std::make_shared<FakeIpc>();
    ipc->is_virtual = is_virtual;
    const auto call = is_virtual ? ub_register_virtual_memory : ub_register_memory_locally;
    with_two_managers(ipc, [&](UserBuffersManager& manager, const std::function<void()>& barrier) {
      if (manager.rank() == 0) {
        const std::byte* data = ipc->allocate(OwnSum::room);
        EXPECT_EQ(call(in_c(manager), data, 8, nullptr), UB_ERROR_INVALID_ARGUMENT);
        EXPECT_TRUE(contains(ub_last_error(), {"registration is NULL"}));
        ub_registration* registration = nullptr;
        EXPECT_EQ(call(in_c(manager), data, 8, &registration), UB_SUCCESS);
        EXPECT_EQ(ub_registration_mapped_bytes(registration), OwnSum::room);
        ub_registration_destroy(registration);
      }
      barrier();
    });
  }
}

TEST(CRegistration, ANullManagerIsRefusedAndANullHandleIsEmpty) {
  ub_registration* registration = nullptr;
  EXPECT_EQ(ub_register_memory(nullptr, nullptr, 0, &registration), UB_ERROR_INVALID_ARGUMENT);
  EXPECT_EQ(ub_register_graph_inputs(nullptr, &registration), UB_ERROR_INVALID_ARGUMENT);
  EXPECT_TRUE(contains(ub_last_error(), {"manager is NULL"}));
  EXPECT_EQ(ub_registration_mapped_bytes(nullptr), 0U);
  ub_registration_destroy(nullptr);
}

}  // namespace
}  // namespace ub::test
