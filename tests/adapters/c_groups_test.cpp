#include "adapters/c_support.hpp"

namespace ub::test {
namespace {

/// This rank's number in a group, and the manager's number for each of the group's ranks.
std::pair<int, std::vector<int>> place_in(const ub_communicator* group) {
  auto info = sized<ub_communicator_info>();
  ok(ub_communicator_get_info(group, &info));
  std::vector<int> members(info.world_size, -1);
  ok(ub_communicator_world_ranks(group, members.data(), info.world_size));
  return {info.rank, members};
}

TEST_P(Peers, ASplitFromCOrdersByKeyAndLeavesOutANegativeColor) {
  run([](const Rank& rank) {
    CRank c(rank);
    ub_communicator* group = c.comm;
    ok(ub_communicator_split(c.comm, rank.index() == 0 ? -1 : 5, -rank.index(), nullptr, &group));
    if (rank.index() == 0) {
      EXPECT_EQ(group, nullptr);
    } else {
      std::vector<int> members;
      for (int member = rank.size() - 1; member > 0; --member) members.push_back(member);
      EXPECT_EQ(place_in(group), std::pair(rank.size() - 1 - rank.index(), members));
      const Guarded data = c.buffer({1.0 * rank.index()});
      ok(ub_all_reduce(group, data.data(), data.data(), 1, UB_F32, c.stream, nullptr));
      EXPECT_TRUE(data.holds(floats({rank.size() * (rank.size() - 1) / 2.0})));
    }
    rank.barrier();
    ub_communicator_destroy(group);
  });
}

TEST_P(Peers, AnErrorOfAGroupFromCNumbersTheRankInBothWays) {
  run([](const Rank& rank) {
    CRank c(rank);
    const int last = rank.size() - 1;
    const std::vector<int> members{last, 0};
    ub_communicator* group = nullptr;
    if (rank.index() == 0 || rank.is_last()) {
      ok(ub_communicator_of_ranks(reinterpret_cast<ub_manager*>(&c.manager), members.data(), 2,
                                  nullptr, &group));
      EXPECT_EQ(place_in(group), std::pair(rank.is_last() ? 0 : 1, members));
    }
    rank.barrier();
    if (rank.is_last()) ok(ub_communicator_abort(group, "a reason from C"));
    if (group != nullptr) {
      EXPECT_TRUE(eventually([&] { return ub_communicator_check(group) == UB_ERROR_ABORTED; }));
      EXPECT_EQ(std::pair(ub_last_error_rank(), ub_last_error_group_rank()), std::pair(last, 0));
      EXPECT_EQ(ub_communicator_check(nullptr), UB_ERROR_INVALID_ARGUMENT);
      EXPECT_EQ(ub_last_error_group_rank(), -1);
    }
    rank.barrier();
    ub_communicator_destroy(group);
  });
}

TEST_P(Pair, BadArgumentsForAGroupFromCAreNamedAndNothingIsWritten) {
  run([](const Rank& rank) {
    CRank c(rank);
    auto* manager = reinterpret_cast<ub_manager*>(&c.manager);
    const ub_status invalid = UB_ERROR_INVALID_ARGUMENT;
    int own = rank.index();
    ub_communicator* group = nullptr;
    EXPECT_TRUE(refused(ub_communicator_of_ranks(manager, nullptr, 1, nullptr, &group), invalid,
                        {"ranks is NULL"}));
    EXPECT_TRUE(refused(ub_communicator_of_ranks(manager, &own, -1, nullptr, &group), invalid,
                        {"-1 ranks"}));
    EXPECT_TRUE(
        refused(ub_communicator_split(c.comm, 0, 0, nullptr, nullptr), invalid, {"group is NULL"}));
    EXPECT_TRUE(refused(ub_communicator_world_ranks(c.comm, &own, 1), invalid,
                        {"2 ranks", "capacity is 1"}));
    EXPECT_EQ(group, nullptr);
    EXPECT_EQ(own, rank.index());
    ok(c.meet());
  });
}

}  // namespace
}  // namespace ub::test
