#include <userbuffers/userbuffers.h>

#include <atomic>
#include <thread>

#include "adapters/c_support.hpp"
#include "adapters/conformance.hpp"
#include "bootstrap/threads.hpp"
#include "support/norm_trial.hpp"

namespace ub::test {
namespace {

// The C and C++ values are written out apart, and converted by casts.
static_assert(UB_ERROR_ABORTED == static_cast<int>(ErrorCode::aborted) &&
              UB_BOOLEAN == static_cast<int>(DataType::boolean) &&
              UB_MAX == static_cast<int>(ReduceOp::max) &&
              UB_BARRIER == static_cast<int>(Collective::barrier) &&
              UB_QUANTIZATION_NVFP4 == static_cast<int>(Quantization::nvfp4) &&
              UB_SCALES_SWIZZLED == static_cast<int>(ScaleLayout::swizzled) &&
              UB_WHEN_FULL_ORDINARY == static_cast<int>(WhenFull::ordinary) &&
              UB_BACKEND_HOST == static_cast<int>(Backend::host) + 1 &&
              UB_ALGORITHM_TWO_SHOT == static_cast<int>(Algorithm::two_shot) + 1);

ub_usage usage_of(const ub_manager* manager) {
  auto usage = sized<ub_usage>();
  ok(ub_manager_get_usage(manager, &usage));
  return usage;
}

Interface through_c(UserBuffersManager& object, Stream /*stream*/) {
  auto* manager = reinterpret_cast<ub_manager*>(&object);
  return {
      [=](std::size_t bytes, std::size_t alignment, Stream stream) {
        const ub_allocate_options options{sizeof options, alignment, UB_WHEN_FULL_FAIL, 0};
        ub_region* region = nullptr;
        ok(ub_allocate(manager, bytes, stream.handle(), &options, &region));
        return ub_region_release(region);
      },
      [=](void* block, Stream stream) { ok(ub_free_on_stream(manager, block, stream.handle())); }};
}

INSTANTIATE_TEST_SUITE_P(C, Conformance,
                         testing::ValuesIn(on_each_backend({{"regions", Subject::Refusal::error,
                                                             true, through_c}})),
                         testing::PrintToStringParamName());

TEST_P(Pair, TheCInterfaceReducesAndSharesAndReportsFailures) {
  const ub_manager_options options = options_for(GetParam().backend);
  run_on_one_node([&](const Rank& rank) {
    Bootstrap inner = rank.bootstrap();
    const ub_bootstrap bootstrap = over(inner);
    ub_stream stream = rank.stream().handle();
    ub_manager* manager = nullptr;
    ub_manager_options bad = options;
    bad.algorithm = rank.is_last() ? 42 : 0;
    EXPECT_TRUE(refused(ub_manager_create(&bootstrap, &bad, &manager), UB_ERROR_INVALID_ARGUMENT,
                        {"rank 1", "algorithm", "42"}));
    bad = options;
    bad.tuning_table = "no such table";
    EXPECT_TRUE(refused(ub_manager_create(&bootstrap, &bad, &manager), UB_ERROR_IO,
                        {"tuning table \"no such table\""}));
    ok(ub_manager_create(&bootstrap, &options, &manager));
    ok(ub_reserve(manager, 1 << 20));
    EXPECT_EQ(usage_of(manager).capacity, 9U << 20);
    std::atomic<ub_status> told = UB_SUCCESS;
    const ub_communicator_options comm_options{
        sizeof comm_options,
        0,
        UB_ALGORITHM_TWO_SHOT,
        2,
        [](void* context, ub_status status, int culprit, const char* /*message*/) {
          EXPECT_EQ(culprit, 1);
          *static_cast<std::atomic<ub_status>*>(context) = status;
        },
        &told,
        0,
        0};
    ub_communicator* comm = nullptr;
    ok(ub_communicator_create(manager, &comm_options, &comm));

    const Message message{few, DataType::bf16, ReduceOp::max};
    ub_region* region = nullptr;
    ok(ub_allocate(manager, message.bytes(), stream, nullptr, &region));
    void* data = ub_region_data(region);
    rank.upload(data, message.input(rank.index()));
    ub_shared_region* shared = nullptr;
    ok(ub_share(manager, data, &shared));
    void* theirs = nullptr;
    size_t size = 0;
    ok(ub_shared_region_get_data(shared, 1 - rank.index(), &theirs, &size));
    EXPECT_EQ(rank.download(theirs, size), message.input(1 - rank.index()));
    EXPECT_TRUE(refused(ub_shared_region_get_data(shared, 2, &theirs, nullptr),
                        UB_ERROR_INVALID_ARGUMENT, {"rank 2"}));
    ok(ub_shared_region_synchronize(shared, stream));
    ok(ub_unshare(manager, shared, stream));
    ub_shared_region_destroy(shared);

    const ub_call_options call{sizeof call, 7, UB_MAX, 0, 0};
    ok(ub_all_reduce(comm, data, data, few, UB_BF16, stream, &call));
    ok(ub_communicator_synchronize(comm, stream));
    EXPECT_EQ(rank.download(data, message.bytes()), message.expected(rank.layout()));

    rank.barrier();
    if (rank.is_last()) ok(ub_communicator_abort(comm, "a reason from C"));
    EXPECT_TRUE(eventually([&] { return told == UB_ERROR_ABORTED; }));
    EXPECT_TRUE(refused(ub_communicator_check(comm), UB_ERROR_ABORTED, {"a reason from C"}));
    EXPECT_EQ(ub_last_error_rank(), 1);
    ub_communicator_destroy(comm);
    ok(ub_manager_destroy(manager));
    ub_region_destroy_on_stream(region, stream);
  });
}

ub_rms_norm_arguments in_c(const RmsNormArguments& call) {
  const auto number = [](auto value) { return static_cast<std::int32_t>(value); };
  return {sizeof(ub_rms_norm_arguments),
          call.rows,
          call.hidden,
          number(call.type),
          call.epsilon,
          call.input,
          call.bias,
          call.residual,
          call.residual_out,
          call.weight,
          call.output,
          call.quantized,
          call.global_scale,
          call.scales,
          call.scale_stride,
          number(call.quantization),
          number(call.scale_layout),
          number(call.sharded_residual),
          number(call.weight_is_f32),
          number(call.one_plus_weight),
          number(call.power_of_two_scales),
          call.pre_weight,
          call.finalize.expert_rows,
          call.finalize.expert_row_count,
          call.finalize.row_indices,
          call.finalize.weights,
          call.finalize.top_k,
          0};
}

TEST_P(Pair, TheCInterfaceHasTheFusedCall) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator object(manager);
    auto* comm = reinterpret_cast<ub_communicator*>(&object);
    for (std::uint64_t variety = 0; variety < 20; ++variety) {
      NormTrial trial(rank, manager, NormCase::mixed(5, 256, DataType::f16, variety));
      EXPECT_TRUE(trial.learn(object));
      const ub_rms_norm_arguments arguments = in_c(trial.arguments());
      ok(ub_supports_rms_norm(comm, &arguments, nullptr));
      ok(ub_all_reduce_rms_norm(comm, &arguments, rank.stream().handle(), nullptr));
      EXPECT_TRUE(trial.verify());
    }

    auto shape = in_c({.rows = 129,
                       .hidden = 80,
                       .quantization = Quantization::nvfp4,
                       .scale_layout = ScaleLayout::swizzled});
    size_t first = 0;
    size_t count = 0;
    ok(ub_scales_size_in_bytes(&shape, &count));
    EXPECT_EQ(count, 256U * 8);
    EXPECT_TRUE(refused(ub_supports_rms_norm(comm, &shape, nullptr), UB_ERROR_INVALID_ARGUMENT,
                        {"epsilon"}));
    EXPECT_TRUE(refused(ub_all_reduce_rms_norm(comm, nullptr, nullptr, nullptr),
                        UB_ERROR_INVALID_ARGUMENT, {"arguments is NULL"}));
    ok(ub_owned_rows(comm, 5, 1, &first, &count));
    EXPECT_EQ(std::pair(first, count), std::pair(size_t{3}, size_t{2}));
  });
}

TEST_P(Pair, TheCInterfaceHasEveryOtherCollective) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator object(manager);
    auto* comm = reinterpret_cast<ub_communicator*>(&object);
    ub_stream stream = rank.stream().handle();
    const Guarded buffer(rank, manager, 16);
    std::byte* data = buffer.data();
    std::byte* own = data + std::ptrdiff_t{8} * rank.index();

    buffer.load(rank.index() == 0 ? floats({1, 2, 3, 4}) : floats({10, 20, 30, 40}));
    ok(ub_reduce_scatter(comm, data, own, 2, UB_F32, stream, nullptr));
    ok(ub_all_gather(comm, own, data, 2, UB_F32, stream, nullptr));
    ok(ub_barrier(comm, stream, nullptr));
    EXPECT_TRUE(buffer.holds(floats({11, 22, 33, 44})));

    buffer.load(rank.index() == 0 ? floats({1, 2, 3, 4}) : floats({10, 20, 30, 40}));
    ok(ub_all_gather_rows(comm, own, data, 3, 1, UB_F32, stream, nullptr));
    ok(ub_broadcast(comm, data + 12, data + 12, 1, UB_F32, 1, stream, nullptr));
    EXPECT_TRUE(buffer.holds(floats({1, 2, 30, 40})));

    buffer.load(rank.index() == 0 ? floats({1, 2, 3, 4}) : floats({10, 20, 30, 40}));
    ok(ub_reduce(comm, data, data, 4, UB_F32, 1, stream, nullptr));
    EXPECT_TRUE(buffer.holds(rank.index() == 0 ? floats({1, 2, 3, 4}) : floats({11, 22, 33, 44})));
    ok(ub_scatter(comm, data, own, 2, UB_F32, 1, stream, nullptr));
    EXPECT_TRUE(
        buffer.holds(rank.index() == 0 ? floats({11, 22, 3, 4}) : floats({11, 22, 33, 44})));
    ok(ub_gather(comm, own, data, 2, UB_F32, 0, stream, nullptr));
    EXPECT_TRUE(buffer.holds(floats({11, 22, 33, 44})));

    ok(ub_supports(comm, UB_SCATTER, 8, UB_U8, nullptr));
    EXPECT_TRUE(refused(ub_supports(comm, UB_REDUCE, 8, UB_F4_E2M1, nullptr),
                        UB_ERROR_INVALID_ARGUMENT, {"f4_e2m1 cannot be reduced"}));
    ok(ub_supports(comm, UB_ALL_GATHER, 8, UB_U8, nullptr));
    EXPECT_TRUE(refused(ub_supports(comm, UB_REDUCE_SCATTER, 8, UB_F4_E2M1, nullptr),
                        UB_ERROR_INVALID_ARGUMENT, {"f4_e2m1 cannot be reduced"}));
  });
}

TEST_P(Pair, WhatTheCInterfaceRefusesOnOneRankIsNamedInTheNextCall) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator object(manager);
    auto* comm = reinterpret_cast<ub_communicator*>(&object);
    ub_stream stream = rank.stream().handle();
    const auto meet = [&] {
      const ub_status status = ub_barrier(comm, stream, nullptr);
      return status != UB_SUCCESS ? status : ub_communicator_synchronize(comm, stream);
    };
    const ub_call_options unsized{};
    if (rank.is_last()) {
      EXPECT_EQ(ub_all_reduce_rms_norm(comm, nullptr, stream, nullptr), UB_ERROR_INVALID_ARGUMENT);
    } else {
      ok(ub_communicator_refuse(comm, "its own check", stream));
    }
    ok(meet());
    rank.barrier();
    if (rank.is_last()) {
      EXPECT_EQ(ub_barrier(comm, stream, &unsized), UB_ERROR_INVALID_ARGUMENT);
    }
    EXPECT_TRUE(refused(meet(), UB_ERROR_MISMATCH, {"rank 1 refused a call", "struct_size"}));
    rank.barrier();
  });
}

/// Three host ranks, made from this thread.
class CInterface : public testing::Test {
 protected:
  void SetUp() override { ok(ub_create_all(&size, &options, managers.data(), nullptr, 3)); }
  void TearDown() override {
    for (ub_manager* manager : managers) ok(ub_manager_destroy(manager));
  }

  int size = 3;
  ub_manager_options options = options_for(Backend::host);
  std::array<ub_manager*, 3> managers{};
};

TEST_F(CInterface, OneThreadMakesEachCollectiveCallForTheWholeGroup) {
  ok(ub_reserve_all(managers.data(), 3, 1 << 20));
  std::array<ub_communicator*, 3> comms{};
  ok(ub_communicator_create_all(managers.data(), 3, nullptr, comms.data()));
  std::array<const void*, 3> pointers{};
  for (int rank = 0; rank < 3; ++rank) {
    auto info = sized<ub_manager_info>();
    ok(ub_manager_get_info(managers[rank], &info));
    EXPECT_EQ(std::tuple(info.rank, info.world_size, info.backend, info.device),
              std::tuple(rank, 3, UB_BACKEND_HOST, -1));
    ub_region* region = nullptr;
    ok(ub_allocate(managers[rank], 100, nullptr, nullptr, &region));
    pointers[rank] = ub_region_release(region);
    ub_communicator_destroy(comms[rank]);
  }
  std::array<ub_shared_region*, 3> shared{};
  ok(ub_share_all(managers.data(), 3, pointers.data(), shared.data()));
  const void* peers = nullptr;
  ok(ub_shared_region_get_peers(shared[0], &peers));
  EXPECT_EQ(static_cast<const ub::Peers*>(peers)->data[2], pointers[2]);
  const std::array<ub_stream, 3> streams{};
  ok(ub_unshare_all(managers.data(), 3, shared.data(), streams.data()));
  EXPECT_TRUE(
      refused(ub_shared_region_get_peers(shared[0], &peers), UB_ERROR_INVALID_STATE, {"unshared"}));
  std::ranges::for_each(shared, ub_shared_region_destroy);
  EXPECT_TRUE(
      refused(ub_reserve_all(managers.data(), 2, 1), UB_ERROR_INVALID_ARGUMENT, {"all ranks"}));
}

TEST_F(CInterface, WithNoSizeItMakesARankForEachGpuOrOneOnTheHost) {
  std::array<ub_manager*, 16> made{};
  std::array<ub_communicator*, 16> comms{};
  int count = 0;
  EXPECT_TRUE(refused(ub_create_all(&count, nullptr, made.data(), comms.data(), 0),
                      UB_ERROR_INVALID_ARGUMENT, {"capacity"}));
  ok(ub_create_all(&count, nullptr, made.data(), comms.data(), 16));
  EXPECT_EQ(count, std::max(gpu::count(), 1));
  ok(ub_communicator_check(comms[0]));
  ok(ub_communicator_order_replays(comms[0]));
  ok(ub_communicator_set_timeout(comms[0], 5000));
  EXPECT_TRUE(
      refused(ub_communicator_set_timeout(comms[0], 0), UB_ERROR_INVALID_ARGUMENT, {"timeout"}));
  const char* text = nullptr;
  ok(ub_manager_describe(made[0], &text));
  EXPECT_TRUE(contains(text, {gpu::count() > 0 ? "backend: cuda" : "backend: host"}));
  std::ranges::for_each(comms, ub_communicator_destroy);
  std::ranges::for_each(made, ub_manager_destroy);
}

TEST_F(CInterface, RegionsAreDescribedFoundMarkedAndFreed) {
  ub_region* region = nullptr;
  ok(ub_allocate(managers[0], 100, nullptr, nullptr, &region));
  auto own = sized<ub_descriptor>();
  auto found = sized<ub_descriptor>();
  ok(ub_region_get_descriptor(region, &own));
  ok(ub_find(managers[0], static_cast<char*>(own.address) + 99, &found));
  EXPECT_EQ(std::tuple(found.address, found.size, found.segment),
            std::tuple(ub_region_data(region), 100, 0));
  ok(ub_mark_used(managers[0], own.address, nullptr));
  EXPECT_TRUE(
      refused(ub_free(managers[0], own.address), UB_ERROR_INVALID_ARGUMENT, {"still owns"}));
  ub_region_destroy(region);
  ok(ub_find(managers[0], own.address, &found));
  EXPECT_EQ(std::tuple(found.address, found.segment), std::tuple(nullptr, -1));

  ub_graph_pool* pool = nullptr;
  ok(ub_graph_pool_create(managers[0], &pool));
  ok(ub_graph_pool_join(pool, nullptr));
  ub_graph_pool_destroy(pool);
  size_t bytes = 0;
  ok(ub_size_in_bytes(UB_F4_E2M1, 3, &bytes));
  EXPECT_EQ(bytes, 2U);
  EXPECT_STREQ(ub_version(), version());
}

TEST_F(CInterface, AStructSizeThatNoReleaseHadIsRefusedAndNothingIsWritten) {
  for (const size_t bad : {size_t{0}, sizeof(void*), sizeof(ub_usage) - 8, sizeof(ub_usage) + 1}) {
    auto usage = sized<ub_usage>();
    usage.struct_size = bad;
    usage.capacity = 77;
    EXPECT_TRUE(refused(ub_manager_get_usage(managers[0], &usage), UB_ERROR_INVALID_ARGUMENT,
                        {"struct_size", std::to_string(bad)}));
    EXPECT_EQ(usage.capacity, 77U);
  }
  const ub_allocate_options cut{sizeof(void*), 4096, UB_WHEN_FULL_FAIL, 0};
  ub_region* region = nullptr;
  EXPECT_TRUE(refused(ub_allocate(managers[0], 1, nullptr, &cut, &region),
                      UB_ERROR_INVALID_ARGUMENT, {"struct_size"}));
}

TEST_F(CInterface, StructsMayBeNewerThanTheLibrary) {
  struct {
    ub_usage known;
    uint64_t later;
  } usage{sized<ub_usage>(), 77};
  usage.known.struct_size = sizeof usage;
  ok(ub_manager_get_usage(managers[0], &usage.known));
  EXPECT_EQ(std::pair(usage.known.capacity, usage.later), std::pair(size_t{8} << 20, uint64_t{0}));

  struct {
    ub_allocate_options known;
    uint64_t later;
  } newer{{sizeof newer, 0, 99, 0}, 0};
  ub_region* region = nullptr;
  const auto allocate = [&] { return ub_allocate(managers[0], 0, nullptr, &newer.known, &region); };
  EXPECT_TRUE(refused(allocate(), UB_ERROR_INVALID_ARGUMENT, {"99"}));
  newer.later = 1;
  EXPECT_TRUE(refused(allocate(), UB_ERROR_UNSUPPORTED, {"does not know"}));
  EXPECT_EQ(region, nullptr);
  newer.known.when_full = UB_WHEN_FULL_FAIL;
  newer.later = 0;
  ok(allocate());
  ub_region_destroy(region);
}

TEST_F(CInterface, NullIsRefusedByNameAndEachThreadHasItsOwnError) {
  ub_region* region = nullptr;
  const ub_status invalid = UB_ERROR_INVALID_ARGUMENT;
  EXPECT_TRUE(
      refused(ub_allocate(nullptr, 1, nullptr, nullptr, &region), invalid, {"manager is NULL"}));
  EXPECT_TRUE(refused(ub_allocate(managers[0], 1, nullptr, nullptr, nullptr), invalid, {"region"}));
  EXPECT_EQ(usage_of(managers[0]).peak, 0U);
  EXPECT_TRUE(
      refused(ub_manager_create(nullptr, nullptr, managers.data()), invalid, {"bootstrap"}));
  EXPECT_TRUE(refused(ub_reserve_all(nullptr, 3, 1), invalid, {"managers"}));
  EXPECT_TRUE(refused(ub_communicator_check(nullptr), invalid, {"communicator"}));
  std::thread([] {
    EXPECT_STREQ(ub_last_error(), "");
    EXPECT_EQ(ub_manager_get_info(nullptr, nullptr), UB_ERROR_INVALID_ARGUMENT);
  }).join();
  EXPECT_TRUE(contains(ub_last_error(), {"communicator"}));
  ub_region_destroy(nullptr);
  ub_communicator_destroy(nullptr);
  EXPECT_EQ(ub_manager_destroy(nullptr), UB_SUCCESS);
}

TEST_F(CInterface, TheProcessWideManagerIsTheOneThatCppSees) {
  Bootstrap alone = thread_bootstraps(1)[0];
  ub_bootstrap bootstrap = over(alone);
  ub_manager* manager = nullptr;
  EXPECT_TRUE(refused(ub_get_instance(&manager), UB_ERROR_INVALID_STATE, {"initialize"}));
  ok(ub_initialize(&bootstrap, &options));
  ok(ub_get_instance(&manager));
  const Region region = UserBuffersManager::get_instance().allocate(256);
  EXPECT_EQ(usage_of(manager).in_use, 256U);
  EXPECT_TRUE(refused(ub_manager_destroy(manager), UB_ERROR_INVALID_ARGUMENT, {"ub_finalize"}));
  ub_finalize();
  EXPECT_FALSE(UserBuffersManager::is_initialized());

  bootstrap.all_gather = [](void*, const void*, void*, size_t, int64_t) -> int {
    return UB_ERROR_TIMEOUT;
  };
  bootstrap.world_size = 2;
  EXPECT_TRUE(
      refused(ub_initialize(&bootstrap, &options), UB_ERROR_TIMEOUT, {"all_gather returned 7"}));
}

}  // namespace
}  // namespace ub::test
