// Runs the suite with ranks as threads, and the tests that need no ranks.

#include <deque>
#include <mutex>
#include <string_view>

#include "bootstrap/threads.hpp"
#include "child_rank.hpp"
#include "support/worlds.hpp"

namespace ub::test {

// NCCL's calls may wait for the whole device, so its ranks are processes.
bool offers(const World& world) { return world.mapping != Mapping::nccl; }

void run_world(const World& world, const Scenario& scenario) {
  std::mutex mutex;
  std::deque<std::vector<Bootstrap>> groups;
  detail::run_together(world.size, [&](std::size_t index) {
    std::size_t used = 0;
    const Rank rank(world, static_cast<int>(index), [&] {
      const std::scoped_lock lock(mutex);
      if (used == groups.size()) groups.push_back(thread_bootstraps(world.size));
      return groups[used++][index];
    });
    run_rank(rank, scenario);
  });
}

}  // namespace ub::test

int main(int argc, char** argv) {
  ub::test::prepare_environment(32);
  if (argc == 5 && argv[1] == ub::test::ChildRank::flag) {
    return ub::test::ChildRank::run(argv[2], argv[3], argv[4]);
  }
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
