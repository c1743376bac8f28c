// What can be shown only by reaching into the kernels, which the host allows.

#include <cfenv>
#include <future>

#include "../bench/workload.hpp"
#include "bootstrap/threads.hpp"
#include "collectives/communicator_core.hpp"
#include "collectives/kernel/host_block.hpp"
#include "collectives/kernel/packet.hpp"
#include "collectives/kernel/two_shot.hpp"
#include "memory/access.hpp"
#include "support/worlds.hpp"

namespace ub::test {
namespace {

/// Stops between learning where its peers' buffers are and reading them.
class SlowBlock : public detail::HostBlock {
 public:
  SlowBlock(detail::HostBlockState& state, std::function<void()> pause)
      : HostBlock(state, 0, 0, 1, 1), pause_(std::move(pause)) {}

  template <class Reduction>
  void reduce(const Reduction& reduction, detail::Range range, int targets) const {
    pause_();
    HostBlock::reduce(reduction, range, targets);
  }

 private:
  std::function<void()> pause_;
};

TEST(Protocol, ASlowRankThatReadsAnAbandonedInputDoesNotSucceed) {
  run_world({Backend::host, 2}, [](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager, {.timeout = rank.index() == 0 ? 500ms : 30s});
    Trial trial(rank, manager, {many});
    rank.barrier();
    if (rank.index() == 0) {
      // It has sent its closing flag by the time that it gives up and reuses its input.
      EXPECT_TRUE(fails([&] { trial.enqueue(comm); }, ErrorCode::timeout, {"finish its part"}));
      trial.load(1);
      rank.barrier();
      return;
    }
    const detail::Call call = detail::Access::core(comm)->builder({}).all_reduce(
        trial.input(), trial.output(), many, DataType::f32, {});
    detail::HostBlockState state{};
    SlowBlock block(state, [&] { rank.barrier(); });
    reduce_in_two_shots(block, call, detail::Reduction<detail::F32>{{}, ReduceOp::sum, 2});
    EXPECT_TRUE(fails([&] { comm.check(); }, ErrorCode::timeout));
    EXPECT_TRUE(trial.output_is_nan());
  });
}

/// Sends its header on time, and its packets late.
class DawdlingBlock : public detail::HostBlock {
 public:
  explicit DawdlingBlock(detail::HostBlockState& state) : HostBlock(state, 0, 0, 1, 1) {}

  template <class Task>
  void spread(int crew, int count, Task task) const {
    HostBlock::spread(crew, count, task);
    std::this_thread::sleep_for(50ms);
  }
};

TEST(Protocol, AnIdlePacketCellDoesNotPassForFreshAFullCycleLater) {
  run_world({Backend::host, 2}, [](const Rank& rank) {
    auto manager = rank.manager();
    detail::Tuning tuning = detail::default_tuning(Backend::host, 2);
    tuning.packet_capacity = 128;
    tuning.stamp_bits = 6;
    auto comm = tuned_communicator(manager, tuning, {.algorithm = Algorithm::packet});
    Trial wide(rank, manager, {32});
    EXPECT_TRUE(wide.run(comm));
    for (int call = 1; call < 64; ++call) comm.all_reduce(nullptr, nullptr, 0, DataType::f32);

    wide.load(1);  // This call has the stamp of the first.
    if (rank.index() == 0) {
      wide.enqueue(comm);
    } else {
      detail::HostBlockState state{};
      DawdlingBlock block(state);
      reduce_by_packets<2>(block,
                           detail::Access::core(comm)->builder({}).all_reduce(
                               wide.input(), wide.output(), 32, DataType::f32, {}),
                           detail::Reduction<detail::F32>{{}, ReduceOp::sum, 2});
    }
    EXPECT_TRUE(wide.verify());
  });
}

TEST(Protocol, NoBlockLeavesAFailedCallBeforeEveryRankHasBeenTold) {
  run_world({Backend::host, 1}, [](const Rank& rank) {
    auto manager = rank.manager();
    const Communicator comm(manager);
    const detail::Call call =
        detail::Access::core(comm)->builder({}).all_reduce(nullptr, nullptr, 0, DataType::f32, {});
    call.team.own->claimed = 1;  // Another block has begun to tell them.
    auto leaving = std::async(std::launch::async, [&] {
      give_up(call, 1, ErrorCode::timeout, 1, detail::Awaited::header);
    });
    EXPECT_EQ(leaving.wait_for(100ms), std::future_status::timeout);
    detail::store_release(&call.team.own->published, 1);
  });
}

TEST(Protocol, TheCallersRoundingModeDoesNotChangeASum) {
#ifndef __x86_64__
  GTEST_SKIP() << "only x86-64 is guarded";
#endif
  run_world({Backend::host, 2}, [](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const Trial trial(rank, manager, {few});
    std::fesetround(FE_UPWARD);
    trial.enqueue(comm);
    EXPECT_EQ(std::fegetround(), FE_UPWARD);
    std::fesetround(FE_TONEAREST);
    EXPECT_TRUE(trial.verify());
  });
}

template <class Format>
void expect_like_reference(DataType type) {
  // Around every value of the type, and every midpoint between two.
  for (std::uint64_t bits = 0; bits < (1ULL << 32); bits += 0x1000) {
    for (const std::uint64_t near : {bits, bits + 1, bits + 0xfff}) {
      const auto value = std::bit_cast<float>(static_cast<std::uint32_t>(near));
      ASSERT_EQ(Format::encode(value), encode(type, value)) << near;
    }
  }
  for (std::uint32_t bits = 0; bits < 65536; ++bits) {
    const float value = Format::decode(static_cast<std::uint16_t>(bits));
    ASSERT_EQ(encode(DataType::f64, value), encode(DataType::f64, decode(type, bits))) << bits;
  }
}

TEST(Formats, HalfRoundsAsTheReferenceDoes) { expect_like_reference<detail::F16>(DataType::f16); }
TEST(Formats, Bfloat16RoundsAsTheReferenceDoes) {
  expect_like_reference<detail::BF16>(DataType::bf16);
}

TEST(Formats, TheReferenceKnowsThePublishedValues) {
  EXPECT_EQ(encode(DataType::f16, 65504), 0x7bffU);
  EXPECT_EQ(encode(DataType::f16, 65520), 0x7c00U);
  EXPECT_EQ(encode(DataType::f16, -0x1p-24), 0x8001U);
  EXPECT_EQ(encode(DataType::bf16, 257), 0x4380U);
  EXPECT_EQ(encode(DataType::bf16, 259), 0x4382U);
  EXPECT_EQ(encode(DataType::f32, 0.1), std::bit_cast<std::uint32_t>(0.1F));
  EXPECT_EQ(decode(DataType::f64, std::bit_cast<std::uint64_t>(-0.1)), -0.1);
}

TEST(BenchPattern, AcceptsTheRightSumAndCountsEachWrongElement) {
  std::vector<Bytes> inputs(3, Bytes(200'000));
  for (int rank = 0; rank < 3; ++rank) {
    bench::Pattern(DataType::bf16, ReduceOp::sum, rank, 3).fill(inputs[rank]);
  }
  const bench::Pattern pattern(DataType::bf16, ReduceOp::sum, 0, 3);
  Bytes output = reduce(DataType::bf16, ReduceOp::sum, inputs);
  EXPECT_EQ(pattern.count_wrong(output, false), 0U);
  output.front() ^= std::byte{1};
  output.back() ^= std::byte{1};
  EXPECT_EQ(pattern.count_wrong(output, true), 2U);
  EXPECT_GT(pattern.count_wrong(inputs[0], true), 80'000U);
}

}  // namespace
}  // namespace ub::test
