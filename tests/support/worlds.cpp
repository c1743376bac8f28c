#include "support/worlds.hpp"

#include <cstdlib>

#include "config.hpp"
#include "transport/nccl/nccl.hpp"

namespace ub::test {
namespace {

using Layouts = std::vector<std::string_view>;

auto worlds(const std::vector<int>& sizes, const Layouts& layouts,
            const std::vector<Backend>& backends = {Backend::host, Backend::cuda}) {
  std::vector<World> list;
  for (const Backend backend : backends) {
    for (const int size : sizes) {
      list.push_back({backend, size});
      if (backend == Backend::cuda) list.push_back({backend, size, {}, {}, Mapping::nccl});
      if (size >= 2 && size <= 4) list.push_back({backend, size, {}, {}, Mapping::pinned});
    }
    for (const std::string_view nodes : layouts) {
      const auto size = static_cast<int>(nodes.size());
      if (size <= 4) list.push_back({backend, size, nodes, "tcp"});
      list.push_back({backend, size, nodes, "sm"});
      if (nodes == "aabb") list.push_back({backend, size, nodes, "sm", Mapping::pinned});
    }
  }
  std::erase_if(list, [](const World& world) { return !offers(world); });
  return testing::ValuesIn(list);
}

auto green_worlds() {
  std::vector<World> list{{.backend = Backend::cuda, .size = 2, .green_multiprocessors = 8}};
  std::erase_if(list, [](const World& world) { return !offers(world); });
  return testing::ValuesIn(list);
}

Layouts of_four() { return {"aabb", "aaab", "abcd"}; }

}  // namespace

void WorldTest::SetUp() {
  const World& world = GetParam();
  if (world.backend == Backend::cuda && gpu::count() == 0) GTEST_SKIP() << "no GPU";
  if (world.green_multiprocessors != 0 && !gpu::has_green_contexts())
    GTEST_SKIP() << "this build's CUDA has no green contexts";
  if (world.mapping == Mapping::nccl) {
    if (!detail::nccl_has_windows()) GTEST_SKIP() << "NCCL: " << detail::describe_nccl();
    if (gpu::count() < world.size && std::getenv("NCCL_MULTI_RANK_GPU_ENABLE") == nullptr) {
      GTEST_SKIP() << "NCCL wants a GPU for each rank";
    }
  }
  if (!world.spans_nodes()) return;
  if (UB_WITH_UCX == 0) GTEST_SKIP() << "this build has no UCX";
  transport_.emplace("UCX_TLS", std::string(world.transport));
}

void run_rank(const Rank& rank, const Scenario& scenario) {
  SCOPED_TRACE("rank " + std::to_string(rank.index()));
  try {
    const bool is_green = rank.world().green_multiprocessors != 0;
    const gpu::Context context = is_green ? gpu::current_context() : gpu::Context{};
    rank.barrier();
    scenario(rank);
    if (!is_green) return;
    EXPECT_EQ(gpu::current_context(), context) << "a call replaced the context";
    gpu::select(gpu::selected());
  } catch (const std::exception& error) {
    ADD_FAILURE() << "it threw: " << error.what();
  }
}

void expect_staged_calls(const Rank& rank, const UserBuffersManager& manager, std::uint64_t calls) {
  if (rank.world().mapping == Mapping::pinned) return;
  EXPECT_EQ(manager.usage().staged_calls, calls);
}

/// 21 ranks in uneven nodes, and 64 in 8.
constexpr std::string_view uneven_nodes = "abacabadabacabaeaabba";
constexpr std::string_view eight_nodes =
    "aaaaaaaabbbbbbbbccccccccddddddddeeeeeeeeffffffffgggggggghhhhhhhh";

// "abcbcb" has three unequal nodes, whose ranks are not consecutive.
INSTANTIATE_TEST_SUITE_P(, AnyWorld,
                         worlds({1, 2, 3, 4, 5, 6, 7, 8, 16}, {"aabb", "aaab", "abcd", "abcbcb"}),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Green, AnyWorld, green_worlds(), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, GreenPair, green_worlds(), testing::PrintToStringParamName());
// So many ranks that share a GPU would leave no room for each other's blocks.
INSTANTIATE_TEST_SUITE_P(Uneven, AnyWorld, worlds({}, {uneven_nodes}, {Backend::host}),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Large, AnyWorld, worlds({}, {eight_nodes}, {Backend::host}),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, Peers, worlds({2, 3, 4, 8}, of_four()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, GpuPeers, worlds({2, 3, 4, 8}, {"aabb"}, {Backend::cuda}),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, Pair, worlds({2}, {"ab"}), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, Trio, worlds({3}, {"aba"}), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, Quartet, worlds({4}, of_four()), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, SeveralNodes, worlds({}, of_four()), testing::PrintToStringParamName());

// Under mpirun, a fixture that does not want the job's size has no cases.
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(AnyWorld);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Peers);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(GpuPeers);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Pair);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(GreenPair);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Trio);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Quartet);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(SeveralNodes);

}  // namespace ub::test
