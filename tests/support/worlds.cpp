#include "support/worlds.hpp"

namespace ub::test {
namespace {

auto worlds(const std::vector<int>& sizes,
            const std::vector<Backend>& backends = {Backend::host, Backend::cuda}) {
  std::vector<World> list;
  for (const Backend backend : backends) {
    for (const int size : offered_sizes(sizes)) list.push_back({backend, size});
  }
  return testing::ValuesIn(list);
}

}  // namespace

void run_rank(const Rank& rank, const Scenario& scenario) {
  SCOPED_TRACE("rank " + std::to_string(rank.index()));
  try {
    rank.barrier();
    scenario(rank);
  } catch (const std::exception& error) {
    ADD_FAILURE() << "it threw: " << error.what();
  }
}

INSTANTIATE_TEST_SUITE_P(, AnyWorld, worlds({1, 2, 3, 4, 5, 6, 7, 8, 16}),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, Peers, worlds({2, 3, 4, 8}), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, GpuPeers, worlds({2, 3, 4, 8}, {Backend::cuda}),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, Pair, worlds({2}), testing::PrintToStringParamName());

// Under mpirun, a fixture that does not want the job's size has no cases.
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(AnyWorld);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Peers);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(GpuPeers);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Pair);

}  // namespace ub::test
