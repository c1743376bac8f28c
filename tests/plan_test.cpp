#include "collectives/plan.hpp"

#include <gtest/gtest.h>

namespace ub::test {
namespace {

using detail::Operation;
using detail::Planner;

Planner planner_for(int ranks, Algorithm preference, int budget, Backend backend = Backend::cuda) {
  return {detail::default_tuning(backend, ranks), ranks, preference, budget};
}

TEST(Plan, CoversEveryMessageWithinItsBudgetAndScratch) {
  for (int ranks = 1; ranks <= 16; ++ranks) {
    for (const int budget : {1, 7, 64, 256}) {
      const Planner planner = planner_for(ranks, Algorithm::packet, budget);
      for (const Operation operation : {Operation::all_reduce, Operation::all_gather}) {
        const std::size_t slots = operation == Operation::all_gather ? ranks : 1;
        for (std::size_t bytes = 0; bytes < std::size_t{1} << 47; bytes = bytes * 3 / 2 + 2) {
          const detail::Plan plan = planner.plan_bytes(operation, bytes);
          ASSERT_TRUE(plan.grid >= 1 && plan.grid <= budget);
          ASSERT_GE(plan.grid * plan.block_bytes, bytes);
          ASSERT_GT(plan.round_bytes, 0U);
          ASSERT_LE(plan.grid * slots * plan.round_bytes, planner.staging_capacity());
          ASSERT_EQ(plan.algorithm == Algorithm::packet, bytes <= planner.tuning.packet_capacity);
        }
      }
    }
  }
}

TEST(Plan, LeavesPacketsWhereSeparateGpusWould) {
  for (const auto& [ranks, last] : {std::pair{2, 1024}, {4, 128}, {8, 64}}) {
    const Planner planner = planner_for(ranks, Algorithm::automatic, 64);
    const auto choice = [&](std::size_t kibibytes) {
      return planner.plan_bytes(Operation::all_reduce, kibibytes << 10).algorithm;
    };
    EXPECT_EQ(choice(last), Algorithm::packet) << ranks;
    EXPECT_EQ(choice(2UL * last), Algorithm::two_shot) << ranks;
  }
}

/// An fp32 call that sends every output, which takes the most room.
void expect_rows_fit(const Planner& planner, std::size_t rows, std::uint32_t hidden) {
  namespace side = detail::side;
  detail::Call call{};
  call.shares = detail::Shares::among(planner.world_size, rows);
  call.epilogue.rows = static_cast<std::uint32_t>(rows);
  std::ranges::copy(std::array{4 * hidden, 4 * hidden, 4 * hidden, hidden, hidden / 16 + 4},
                    call.epilogue.pitches);
  call.epilogue.owned_rows = static_cast<std::uint32_t>(call.shares.largest());
  std::ranges::fill(call.extents, 1);
  const auto [algorithm, grid, is_early, block_bytes, round_bytes, plan] = planner.plan_rows(call);

  ASSERT_TRUE(grid >= 1 && grid <= planner.max_blocks);
  const std::size_t strips = plan.strips.value;
  const std::size_t blocks_per_row = plan.blocks_per_row.value;
  const std::size_t most_owned = call.shares.largest();
  if (algorithm == Algorithm::packet) {
    const std::size_t workers = std::size_t{plan.crew.value} * grid;
    ASSERT_LE(plan.crew.value, planner.workers_per_block());
    ASSERT_GE(workers * plan.own_run, most_owned * strips);
    ASSERT_GE(workers * plan.other_run, (rows - most_owned) * strips);
    ASSERT_LE(std::size_t{2} * plan.section_cells + most_owned * strips,
              planner.tuning.packet_capacity / 8);
    ASSERT_LT(rows * strips * std::max(strips, most_owned + 1), 1U << 31);  // For SmallDivisor.
    return;
  }
  ASSERT_EQ(grid * plan.rows_per_block, plan.slots * blocks_per_row);
  ASSERT_GE(blocks_per_row * plan.strips_per_block * detail::strip_bytes, 4 * hidden);
  ASSERT_LT((blocks_per_row - 1) * plan.strips_per_block, strips);
  ASSERT_LE(plan.rows_per_block * strips, detail::max_strips);
  if (blocks_per_row > 1) {
    ASSERT_LE(most_owned, plan.slots);  // Or cells would be used twice.
    ASSERT_LE(most_owned * strips * 8, planner.tuning.packet_capacity);
  }
  ASSERT_TRUE(plan.round_rows > 0 && plan.round_rows % plan.slots == 0);
  std::size_t end = 0;
  for (const int which : {side::input, side::output, side::quantized, side::scales}) {
    ASSERT_GE(plan.sections[which], end);
    end = plan.sections[which] +
          std::size_t{plan.round_rows} * planner.world_size * call.epilogue.pitches[which];
  }
  ASSERT_LE(end, planner.staging_capacity());
}

TEST(Plan, CoversEveryRowWithinItsBudgetAndScratch) {
  for (const Backend backend : {Backend::cuda, Backend::host}) {
    for (int ranks = 1; ranks <= 16; ++ranks) {
      for (const int budget : {1, 7, 64, 256}) {
        for (const std::uint32_t hidden : {1, 128, 769, 4096, 20000, 32768}) {
          for (std::size_t rows = 0; rows < std::size_t{1} << 30; rows = rows * 3 / 2 + 1) {
            expect_rows_fit(planner_for(ranks, Algorithm::automatic, budget, backend), rows,
                            hidden);
            ASSERT_FALSE(HasFailure()) << ranks << ' ' << budget << ' ' << hidden << ' ' << rows;
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace ub::test
