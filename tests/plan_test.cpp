// The choice of algorithm, and how calls are cut up among blocks.

#include <gtest/gtest.h>

#include <utility>

#include "collectives/list.hpp"
#include "communicator/choice.hpp"

namespace ub::test {
namespace {

namespace collective = detail::collective;

using collective::AllGather, collective::AllGatherRows, collective::AllReduce,
    collective::AllReduceRmsNorm, collective::Broadcast, collective::ReduceScatter;
using detail::Planner;

Planner planner_for(int ranks, Algorithm preference, int budget, Backend backend = Backend::cuda) {
  return {detail::default_sizing(backend, ranks), ranks, preference, budget};
}

/// Of rank 0. `bytes` is the message, or one part where it has parts.
template <class C>
detail::Plan plan_of(const Planner& planner, std::size_t bytes,
                     std::optional<std::size_t> tuned_limit = {}) {
  const int ranks = planner.world_size;
  const std::size_t count = C::traits.size == detail::Size::rows ? ranks : bytes;
  typename C::Parameters call{};
  C::set_sizes(call, {.count = count, .type = DataType::u8, .hidden = bytes}, 0, ranks);
  detail::choose_and_plan<C>(call, planner, tuned_limit);
  return call.plan;
}

template <class C>
void expect_covered(const Planner& planner, std::size_t bytes) {
  const std::size_t ranks = planner.world_size;
  const std::size_t capacity = planner.sizing.packet_capacity;
  const detail::Plan plan = plan_of<C>(planner, bytes);
  ASSERT_TRUE(plan.grid >= 1 && plan.grid <= planner.max_blocks);
  const bool may_slice = std::same_as<C, AllReduce> && ranks > 2;
  ASSERT_EQ(plan.algorithm == Algorithm::packet,
            bytes <= (may_slice ? capacity / 2 * ranks : capacity));
  if (plan.algorithm == Algorithm::packet) {
    const std::size_t dealt = plan.dealt_bytes;
    ASSERT_GE(plan.grid * plan.block_bytes, dealt);
    ASSERT_TRUE(dealt == bytes || (may_slice && dealt * ranks >= bytes && 2 * dealt <= capacity));
  } else {
    ASSERT_GE(plan.grid * plan.block_bytes, bytes);
    ASSERT_GT(plan.round_bytes, 0U);
    ASSERT_LE(plan.grid * plan.round_bytes, planner.section_bytes());
  }
}

/// Calls `visit(C{})` for each collective that takes a count.
void for_each_counted(auto visit) {
  detail::Collectives::for_each([&]<class C>(C each) {
    SCOPED_TRACE(C::traits.name);
    if constexpr (detail::ByAlgorithms<C> && C::traits.size == detail::Size::count) visit(each);
  });
}

TEST(Plan, CoversEveryMessageWithinItsBudgetAndScratch) {
  for_each_counted([]<class C>(C /*collective*/) {
    for (int ranks = 1; ranks <= 16; ++ranks) {
      for (const int budget : {1, 7, 64, 256}) {
        const Planner planner = planner_for(ranks, Algorithm::packet, budget);
        for (std::size_t bytes = 0; bytes < std::size_t{1} << 47; bytes = bytes * 3 / 2 + 2) {
          ASSERT_NO_FATAL_FAILURE(expect_covered<C>(planner, bytes)) << ranks << ' ' << bytes;
        }
      }
    }
  });
}

TEST(Plan, SlicesCoverAnySizeAndAreEven) {
  for (std::uint32_t count = 1; count <= 16; ++count) {
    const auto slicer = detail::Slicer::among(count);
    for (std::size_t bytes = 0; bytes <= detail::max_bytes; bytes += bytes / 64 + 1) {
      const std::size_t even =
          detail::divide_up(bytes, count * detail::cut_bytes) * detail::cut_bytes;
      std::size_t end = 0;
      for (std::uint32_t index = 0; index < count; ++index) {
        const detail::Range slice = slicer.slice(bytes, index);
        ASSERT_EQ(slice.begin, std::exchange(end, slice.end));
        ASSERT_TRUE(end % detail::cut_bytes == 0 || end == bytes);
        ASSERT_LE(slice.size(), even + (bytes <= 4 << 20 ? 0 : (bytes >> 20) + detail::cut_bytes));
      }
      ASSERT_EQ(end, bytes) << count << " slices";
    }
  }
}

/// The largest message, in steps of 1 KiB for each rank, that goes by packets. None above it does.
template <class C>
std::size_t packet_limit(const Planner& planner, std::optional<std::size_t> tuned_limit = {}) {
  std::size_t limit = 0;
  for (std::size_t kibibytes = 1; kibibytes <= 4096; ++kibibytes) {
    if (plan_of<C>(planner, kibibytes << 10, tuned_limit).algorithm != Algorithm::packet) continue;
    EXPECT_EQ(kibibytes, ++limit);
  }
  return limit * (C::traits.has_parts() ? planner.world_size : 1);
}

TEST(Plan, LeavesPacketsWhereSeparateGpusWould) {
  using Limits = std::array<std::size_t, 3>;  // At 2, 4 and 8 ranks, as in docs/guides/tuning.md.
  const auto limits = []<class C>(C /*collective*/) {
    Limits found{};
    for (int i = 0; i < 3; ++i)
      found[i] = packet_limit<C>(planner_for(2 << i, Algorithm::automatic, 64));
    return found;
  };
  EXPECT_EQ(limits(AllReduce{}), (Limits{1024, 910, 780}));
  for (const Limits& of_parts :
       {limits(ReduceScatter{}), limits(AllGather{}), limits(AllGatherRows{}),
        limits(collective::Gather{}), limits(collective::Scatter{})}) {
    EXPECT_EQ(of_parts, (Limits{2048, 1364, 1168}));
  }
  EXPECT_EQ(limits(Broadcast{}), (Limits{1024, 341, 131}));
  EXPECT_EQ(limits(collective::Reduce{}), (Limits{1024, 341, 131}));
}

TEST(Plan, AnAllReduceByPacketsTakesTwoStepsWhereSeparateGpusWould) {
  const auto slices = [](int ranks, std::size_t kibibytes) {
    const Planner planner = planner_for(ranks, Algorithm::automatic, 64);
    return (kibibytes << 10) / plan_of<AllReduce>(planner, kibibytes << 10).dealt_bytes;
  };
  EXPECT_EQ(slices(2, 1024), 1U);
  EXPECT_EQ(slices(4, 113), 1U);
  EXPECT_EQ(slices(4, 114), 4U);
  EXPECT_EQ(slices(8, 32), 1U);
  EXPECT_EQ(slices(8, 33), 8U);
}

TEST(Plan, TheScratchHasRoomWherePacketsAreCheapest) {
  for_each_counted([]<class C>(C /*collective*/) {
    for (int ranks = 2; ranks <= 16; ++ranks) {
      Planner planner = planner_for(ranks, Algorithm::automatic, 64);
      const std::size_t beyond = planner.sizing.packet_capacity + detail::cut_bytes;
      planner.sizing.packet_capacity *= 64;
      const std::size_t bytes = std::same_as<C, AllReduce> ? beyond / 2 * ranks : beyond;
      EXPECT_EQ(plan_of<C>(planner, bytes).algorithm, Algorithm::two_shot) << ranks;
    }
  });
}

/// The position of the algorithm for bf16 rows of 4,096 whose outputs have `results` bytes in a
/// row.
std::size_t fused_choice(const Planner& planner, std::size_t rows, std::size_t results,
                         RmsNormArguments arguments = {.hidden = 4096}) {
  arguments.rows = rows;
  arguments.type = DataType::bf16;
  detail::NormCall call{};
  AllReduceRmsNorm::set_sizes(call, {arguments}, 0, planner.world_size);
  call.extents[detail::slot::output] = rows * results;
  return detail::choose_and_plan<AllReduceRmsNorm>(call, planner, {});
}

template <class A>
constexpr std::size_t fused = AllReduceRmsNorm::Algorithms::index_of<A>();

TEST(Plan, TheFusedCallTakesOneExchangeForFewRowsAndTheFewestBytesForMany) {
  constexpr std::size_t row = 8192;
  for (const auto& [ranks, most_rows] : {std::pair{2, 128}, {4, 14}, {8, 4}}) {
    const Planner planner = planner_for(ranks, Algorithm::automatic, 64);
    EXPECT_EQ(fused_choice(planner, 1, 2 * row), fused<AllReduceRmsNorm::OneShotThenNorm>);
    EXPECT_EQ(fused_choice(planner, most_rows, 2 * row), fused<AllReduceRmsNorm::OneShotThenNorm>);
    EXPECT_NE(fused_choice(planner, most_rows + 1, 2 * row),
              fused<AllReduceRmsNorm::OneShotThenNorm>);
    EXPECT_EQ(fused_choice(planner, 256, row + row / 128),
              fused<AllReduceRmsNorm::TwoShotOfResidual>);
    EXPECT_EQ(fused_choice(planner, 256, row), fused<AllReduceRmsNorm::TwoShot>);
    // The host has no link to spare.
    EXPECT_EQ(
        fused_choice(planner_for(ranks, Algorithm::automatic, 1, Backend::host), 256, 2 * row),
        fused<AllReduceRmsNorm::TwoShot>);
  }
}

TEST(Plan, TheFusedCallLeavesPacketsWhereSeparateGpusWould) {
  constexpr std::size_t results = std::size_t{2} * 8192;
  // As in docs/guides/tuning.md.
  for (const auto& [ranks, most_rows] : {std::pair{4, 112}, {8, 96}}) {
    const Planner planner = planner_for(ranks, Algorithm::automatic, 64);
    EXPECT_EQ(fused_choice(planner, most_rows, results), fused<AllReduceRmsNorm::TwoStepsThenNorm>);
    EXPECT_EQ(fused_choice(planner, most_rows + ranks, results),
              fused<AllReduceRmsNorm::TwoShotOfResidual>);
  }
}

TEST(Plan, FewRowsThatTheSecondKernelDoesNotTakeGoInOneKernel) {
  const Planner planner = planner_for(4, Algorithm::automatic, 64);
  for (const RmsNormArguments& arguments :
       {RmsNormArguments{.hidden = 4096, .sharded_residual = true},
        {.hidden = 4096, .weight_is_f32 = true},
        {.hidden = 8200}}) {
    EXPECT_EQ(fused_choice(planner, 1, 8192, arguments), fused<AllReduceRmsNorm::OneShot>);
    EXPECT_EQ(fused_choice(planner, 32, 32768, arguments), fused<AllReduceRmsNorm::TwoSteps>);
  }
}

TEST(Plan, ASecondKernelStartsWithoutSignalsOnlyIfBothFitIntoTheBudget) {
  const Planner planner = planner_for(4, Algorithm::automatic, 16);
  detail::Plan plan = planner.by_packets(8192);
  plan.second_grid = planner.max_blocks - plan.grid;
  EXPECT_FALSE(detail::signals_residency(planner, plan, 8192));
  ++plan.second_grid;
  EXPECT_TRUE(detail::signals_residency(planner, plan, 8192));
}

TEST(Plan, ASmallerBudgetLeavesPacketsSooner) {
  EXPECT_EQ(fused_choice(planner_for(4, Algorithm::automatic, 64), 48, 4096),
            fused<AllReduceRmsNorm::TwoStepsThenNorm>);
  EXPECT_EQ(fused_choice(planner_for(4, Algorithm::automatic, 8), 48, 4096),
            fused<AllReduceRmsNorm::TwoShot>);
  EXPECT_EQ(packet_limit<AllReduce>(planner_for(2, Algorithm::automatic, 4)), 64U);
  EXPECT_EQ(packet_limit<AllReduce>(planner_for(4, Algorithm::automatic, 4)), 85U);
  EXPECT_EQ(packet_limit<AllReduce>(planner_for(8, Algorithm::automatic, 1)), 18U);
}

TEST(Plan, AMeasuredLimitWinsOverTheModelButNotOverTheUserOrTheScratch) {
  Planner planner = planner_for(8, Algorithm::automatic, 4);
  EXPECT_EQ(packet_limit<AllReduce>(planner, 200 << 10), 200U);
  EXPECT_EQ(packet_limit<ReduceScatter>(planner), 8 * 64U);
  EXPECT_EQ(packet_limit<AllGatherRows>(planner, 0), 0U);
  EXPECT_EQ(packet_limit<Broadcast>(planner, 1 << 30), planner.sizing.packet_capacity >> 10);
  planner.preference = Algorithm::two_shot;
  EXPECT_EQ(packet_limit<AllReduce>(planner, 200 << 10), 0U);
}

/// An fp32 call that sends every output, which takes the most room.
void expect_rows_fit(const Planner& planner, std::size_t rows, std::uint32_t hidden) {
  namespace slot = detail::slot;
  detail::NormCall call{};
  AllReduceRmsNorm::set_sizes(call, {{.rows = rows, .hidden = hidden, .type = DataType::f32}}, 0,
                              planner.world_size);
  call.epilogue.pitches[slot::scales] = hidden / 16 + 4;
  for (int which = 0; which < slot::total; ++which) {
    call.extents[which] = std::max<std::size_t>(rows, 1) * call.epilogue.pitches[which];
  }
  const std::size_t chosen = detail::choose_and_plan<AllReduceRmsNorm>(call, planner, {});
  const int grid = call.plan.grid;
  const detail::RowPlan& plan = call.row_plan;

  ASSERT_TRUE(grid >= 1 && grid <= planner.max_blocks);
  const std::size_t strips = plan.strips.value;
  const std::size_t blocks_per_row = plan.blocks_per_row.value;
  const std::size_t most_owned = call.shards.largest();
  if (call.plan.second_grid != 0) {
    ASSERT_LE(call.bytes, planner.section_bytes());
    ASSERT_LE(call.plan.second_grid, detail::max_grid);
    ASSERT_TRUE(planner.sizing.backend == Backend::host || call.plan.second_grid == rows);
    return;
  }
  if (chosen == fused<AllReduceRmsNorm::TwoSteps>) {
    const std::size_t workers = std::size_t{plan.active_workers.value} * grid;
    ASSERT_LE(plan.active_workers.value,
              planner.workers_per_block(detail::NormPacketKernel::cuda_threads));
    ASSERT_GE(workers * plan.own_run, most_owned * strips);
    ASSERT_GE(workers * plan.other_run, (rows - most_owned) * strips);
    ASSERT_LE(std::size_t{2} * plan.section_packets + most_owned * strips,
              planner.sizing.packet_capacity / 8);
    ASSERT_LT(rows * strips * std::max(strips, most_owned + 1), 1U << 31);  // For SmallDivisor.
    return;
  }
  if (chosen == fused<AllReduceRmsNorm::TwoShotOfResidual>) {
    const detail::PullPlan& pull = call.pull_plan;
    ASSERT_GE(std::size_t{pull.block_rows} * grid, most_owned);
    ASSERT_GT(pull.round_rows, 0U);
    ASSERT_TRUE(pull.rows_at_once > 0 && pull.rows_at_once * strips <= detail::max_strips);
    ASSERT_GE(pull.runs.value * detail::PullPlan::run_strips, strips);
    ASSERT_LE(std::size_t{pull.round_rows} * 4 * hidden, pull.scales_offset);
    ASSERT_LE(pull.scales_offset + pull.round_rows * sizeof(detail::RowScales), pull.block_bytes);
    ASSERT_LE(std::size_t{pull.block_bytes} * grid, planner.section_bytes());
    const std::size_t divisor = std::max(pull.runs.value, pull.ranks.value);  // For SmallDivisor.
    ASSERT_LT(std::size_t{pull.round_rows + 1} * pull.ranks.value * pull.runs.value * divisor,
              1U << 31);
    return;
  }
  ASSERT_GE(blocks_per_row * plan.strips_per_block * detail::strip_bytes, 4 * hidden);
  ASSERT_LT((blocks_per_row - 1) * plan.strips_per_block, strips);
  ASSERT_LE(plan.rows_per_block * strips, detail::max_strips);
  // A worker has room for its share of the widest row, which has half the strips in 16 bits.
  const bool is_one_shot = chosen == fused<AllReduceRmsNorm::OneShot>;
  const std::size_t workers = planner.workers_per_block(
      is_one_shot ? detail::NormOneShotKernel::cuda_threads_for(planner.world_size)
                  : detail::cuda_many_threads);
  ASSERT_EQ(plan.active_workers.value * plan.rows_per_block, workers);
  const std::size_t room = detail::max_strips / workers;
  ASSERT_LE(plan.strips_per_worker, strips <= detail::max_strips / 2 ? room / 2 : room);
  ASSERT_EQ(grid * plan.rows_per_block, plan.rows_at_once * blocks_per_row);
  if (blocks_per_row > 1) {
    const std::size_t normed = is_one_shot ? rows : most_owned;
    ASSERT_LE(normed, plan.rows_at_once);  // Or packets would be used twice.
    ASSERT_LE(normed * strips * 8, planner.sizing.packet_capacity);
  }
  if (is_one_shot) {
    ASSERT_LE(rows * strips * detail::strip_bytes, planner.sizing.packet_capacity);
    return;
  }
  ASSERT_TRUE(plan.round_rows > 0 && plan.round_rows % plan.rows_at_once == 0);
  const auto staged_bytes = [&](int which) {
    return std::size_t{plan.round_rows} * call.epilogue.pitches[which];
  };
  ASSERT_LE(staged_bytes(slot::input), planner.section_bytes());
  std::size_t end = 0;
  for (int which = slot::output; which < slot::total; ++which) {
    ASSERT_GE(plan.staged_offsets[which], end);
    end = plan.staged_offsets[which] + staged_bytes(which);
  }
  ASSERT_LE(end, planner.section_bytes());
}

TEST(Plan, CoversEveryRowWithinItsBudgetAndScratch) {
  for (const Backend backend : {Backend::cuda, Backend::host}) {
    for (int ranks = 1; ranks <= 16; ++ranks) {
      for (const int budget : {1, 7, 64, 256}) {
        for (const std::uint32_t hidden : {1, 128, 769, 4096, 20000, 32768}) {
          for (std::size_t rows = 0; rows < std::size_t{1} << 30; rows = rows * 3 / 2 + 1) {
            Planner planner = planner_for(ranks, Algorithm::automatic, budget, backend);
            for (std::size_t position = 0; position < 6; ++position) {
              planner.sizing.forced_position = position;
              expect_rows_fit(planner, rows, hidden);
            }
            ASSERT_FALSE(HasFailure()) << ranks << ' ' << budget << ' ' << hidden << ' ' << rows;
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace ub::test
