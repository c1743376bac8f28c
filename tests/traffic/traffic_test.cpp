// Each algorithm's bytes and exchanges, against the table in docs/protocol.md and the cost model.

#include <gtest/gtest.h>

#include <barrier>
#include <bit>

#include "bootstrap/threads.hpp"
#include "collectives/list.hpp"
#include "communicator/communicator_core.hpp"
#include "manager/access.hpp"
#include "support/expectations.hpp"
#include "support/rank.hpp"
#include "traffic/meter.hpp"

namespace ub::test {
namespace {

namespace collective = detail::collective;

using Holds = Meter::Holds;

constexpr std::size_t hidden = 512;
constexpr std::size_t row_bytes = hidden * sizeof(std::uint16_t);

/// One rank's buffers. Each has room for the whole message.
struct Buffers {
  std::byte* input;
  std::byte* output;
  std::byte* residual;
  std::byte* quantized;
  std::byte* scales;
  std::byte* weight;
};
using Enqueue = std::function<void(Communicator&, const Buffers&)>;

/// Of each algorithm of a collective.
using Estimates = std::vector<std::optional<detail::Estimate>>;

class Traffic : public testing::TestWithParam<int> {
 protected:
  [[nodiscard]] std::size_t message() const { return row_bytes * n; }
  [[nodiscard]] std::size_t count() const { return message() / sizeof(std::uint16_t); }

  /// Of the algorithm at a `position` in its collective's list.
  [[nodiscard]] detail::Traffic measure(std::size_t position, const Enqueue& enqueue,
                                        bool outside_heap) const {
    const int ranks = GetParam();
    auto managers = UserBuffersManager::create_all(
        ranks, {.backend = Backend::host, .heap_size = 6 * message(), .timeout = 60s});
    Meter meter(ranks);
    std::barrier all_ready(ranks);
    detail::run_together(ranks, [&](std::size_t index) {
      const auto rank = static_cast<int>(index);
      detail::Sizing sizing = detail::default_sizing(Backend::host, ranks);
      sizing.packet_capacity = std::bit_ceil(4 * m);
      sizing.forced_position = position;
      sizing.has_links = true;
      sizing.staging_bytes = 2 * message() * ranks;
      Communicator comm = sized_communicator(managers[rank], sizing);
      const Region region = managers[rank].allocate(6 * message());
      std::vector<std::byte> ordinary(region.size());
      std::byte* start = outside_heap ? ordinary.data() : static_cast<std::byte*>(region.data());
      const auto nth = [&](int place) { return start + place * message(); };

      const detail::Team team = detail::Access::core(comm)->team();
      auto* packets = reinterpret_cast<std::byte*>(detail::Team::packets(team.own));
      meter.add_memory(rank, Holds::arrivals, team.own->arrivals, sizeof team.own->arrivals);
      meter.add_memory(rank, Holds::flags, team.own, sizeof *team.own);
      meter.add_memory(rank, Holds::data, packets, team.section(rank, ranks) - packets);
      meter.add_memory(rank, Holds::data, start, region.size());
      all_ready.arrive_and_wait();
      meter.run(rank, [&] { enqueue(comm, {nth(0), nth(1), nth(2), nth(3), nth(4), nth(5)}); });
      all_ready.arrive_and_wait();
    });
    const std::size_t flags_for_each_peer = sizeof(detail::Packet) * detail::field::total + 16;
    EXPECT_LE(meter.most_bytes(Holds::flags) + meter.most_bytes(Holds::arrivals),
              (n - 1) * flags_for_each_peer);
    return {meter.most_bytes(Holds::data), meter.trips()};
  }

  /// For a message of `bytes`.
  template <class C>
  [[nodiscard]] Estimates model(std::size_t bytes) const {
    typename C::Parameters call{};
    C::set_sizes(call, {.count = bytes / (C::traits.has_parts() ? n : 1), .type = DataType::u8}, 0,
                 GetParam());
    const auto all = detail::estimates_of<C>(call, GetParam());
    return {all.begin(), all.end()};
  }

  /// `results` are the bytes of the outputs that every rank gets.
  [[nodiscard]] static Estimates fused_model(std::size_t rows, bool is_sharded,
                                             std::size_t results) {
    using C = collective::AllReduceRmsNorm;
    detail::NormCall call{};
    C::set_sizes(
        call,
        {{.rows = rows, .hidden = hidden, .type = DataType::bf16, .sharded_residual = is_sharded}},
        0, GetParam());
    call.extents[detail::slot::output] = results;
    const auto all = detail::estimates_of<C>(call, GetParam());
    return {all.begin(), all.end()};
  }

  /// For each algorithm that applies, with buffers in the heap and outside it.
  void expect(const Estimates& estimates, const Enqueue& enqueue,
              const std::vector<detail::Traffic>& expected) const {
    ASSERT_EQ(std::ranges::count_if(estimates, [](const auto& one) { return one.has_value(); }),
              expected.size());
    auto next = expected.begin();
    for (std::size_t position = 0; position < estimates.size(); ++position) {
      const std::optional<detail::Estimate>& modelled = estimates[position];
      if (!modelled) continue;
      SCOPED_TRACE(fmt::format("algorithm {}", position));
      const auto [bytes, trips] = *next++;
      EXPECT_EQ(modelled->traffic.bytes, bytes);
      EXPECT_EQ(modelled->traffic.trips, trips);
      for (const bool outside_heap : {false, true}) {
        if (outside_heap && modelled->kind == Algorithm::packet) continue;  // They never look.
        const detail::Traffic measured = measure(position, enqueue, outside_heap);
        EXPECT_EQ(measured.bytes, bytes) << "outside the heap: " << outside_heap;
        EXPECT_EQ(measured.trips, trips) << "outside the heap: " << outside_heap;
      }
    }
  }

  const std::size_t n = GetParam();
  const std::size_t m = message();
};

TEST_P(Traffic, OfAnAllReduce) {
  const auto enqueue = [&](Communicator& comm, const Buffers& buffers) {
    comm.all_reduce(buffers.input, buffers.output, count(), DataType::bf16);
  };
  std::vector<detail::Traffic> expected{
      {2 * (n - 1) * m, 1}, {4 * (n - 1) * m / n, 2}, {2 * (n - 1) * m / n, 6}};
  if (n == 2) expected.erase(expected.begin() + 1);  // They would send as much as in one step.
  expect(model<collective::AllReduce>(m), enqueue, expected);
}

TEST_P(Traffic, OfAReduceScatter) {
  const auto enqueue = [&](Communicator& comm, const Buffers& buffers) {
    comm.reduce_scatter(buffers.input, buffers.output, count() / n, DataType::bf16);
  };
  expect(model<collective::ReduceScatter>(m), enqueue,
         {{2 * (n - 1) * m / n, 1}, {(n - 1) * m / n, 4}});
}

TEST_P(Traffic, OfAnAllGather) {
  const auto enqueue = [&](Communicator& comm, const Buffers& buffers) {
    comm.all_gather(buffers.input, buffers.output, count() / n, DataType::bf16);
  };
  expect(model<collective::AllGather>(m), enqueue,
         {{2 * (n - 1) * m / n, 1}, {(n - 1) * m / n, 4}});
}

TEST_P(Traffic, OfABroadcast) {
  const std::size_t bytes = row_bytes * (n - 1);  // All but the root divide it.
  const auto enqueue = [&](Communicator& comm, const Buffers& buffers) {
    comm.broadcast(buffers.input, buffers.output, bytes, DataType::u8, 1);
  };
  expect(model<collective::Broadcast>(bytes), enqueue,
         {{2 * (n - 1) * bytes, 1}, {bytes, n > 2 ? 6 : 4}});
}

TEST_P(Traffic, OfAReduce) {
  const std::size_t bytes = row_bytes * (n - 1);  // All but the root divide it.
  const auto enqueue = [&](Communicator& comm, const Buffers& buffers) {
    comm.reduce(buffers.input, buffers.output, bytes / 2, DataType::bf16, 1);
  };
  expect(model<collective::Reduce>(bytes), enqueue, {{2 * (n - 1) * bytes, 1}, {bytes, 6}});
}

TEST_P(Traffic, OfAGather) {
  const auto enqueue = [&](Communicator& comm, const Buffers& buffers) {
    comm.gather(buffers.input, buffers.output, count() / n, DataType::bf16, 1);
  };
  expect(model<collective::Gather>(m), enqueue, {{2 * (n - 1) * m / n, 1}, {(n - 1) * m / n, 4}});
}

TEST_P(Traffic, OfAScatter) {
  const auto enqueue = [&](Communicator& comm, const Buffers& buffers) {
    comm.scatter(buffers.input, buffers.output, count() / n, DataType::bf16, 1);
  };
  expect(model<collective::Scatter>(m), enqueue, {{2 * (n - 1) * m / n, 1}, {(n - 1) * m / n, 4}});
}

TEST_P(Traffic, OfAnAllToAll) {
  const auto enqueue = [&](Communicator& comm, const Buffers& buffers) {
    comm.all_to_all(buffers.input, buffers.output, count() / n, DataType::bf16);
  };
  expect(model<collective::AllToAll>(m), enqueue, {{2 * (n - 1) * m / n, 1}, {(n - 1) * m / n, 4}});
}

TEST_P(Traffic, OfABarrier) {
  const auto enqueue = [](Communicator& comm, const Buffers& /*buffers*/) { comm.barrier(); };
  expect(model<collective::Barrier>(0), enqueue, {{0, 1}});
}

Enqueue fused_call(std::size_t rows, bool is_sharded) {
  return [=](Communicator& comm, const Buffers& buffers) {
    comm.all_reduce_rms_norm({.rows = rows,
                              .hidden = hidden,
                              .type = DataType::bf16,
                              .input = buffers.input,
                              .residual = buffers.residual,
                              .residual_out = buffers.residual,
                              .sharded_residual = is_sharded,
                              .weight = buffers.weight,
                              .epsilon = 1,
                              .quantization = Quantization::fp8_per_token,
                              .quantized = buffers.quantized,
                              .scales = buffers.scales});
  };
}

/// The two-shot of the residual pulls a word of scales with each 2 KiB of a row, or fewer bytes.
constexpr std::size_t row_scales = 8 * detail::divide_up<std::size_t>(row_bytes, 2048);

/// That of a fused call's algorithms, where the first are those of an all-reduce by packets.
std::vector<detail::Traffic> after_plain_packets(std::size_t n, std::size_t bytes,
                                                 std::vector<detail::Traffic> others) {
  if (n > 2) others.insert(others.begin(), {4 * (n - 1) * bytes / n, 2});
  others.insert(others.begin(), {2 * (n - 1) * bytes, 1});
  return others;
}

TEST_P(Traffic, OfTheFusedCallWithAWholeAndAShardedResidual) {
  for (const bool is_sharded : {false, true}) {
    const std::size_t r = (is_sharded ? 0 : m) + m / 2 + n * sizeof(float);
    const std::vector<detail::Traffic> in_one_kernel{
        {2 * (n - 1) * (m + (is_sharded ? m / n : 0)), 1},
        {(4 * m + m / 32) * (n - 1) / n, 2},
        {(n - 1) * (m + r) / n, 6},
        {(2 * m + n * row_scales) * (n - 1) / n, 6}};
    expect(fused_model(n, is_sharded, r), fused_call(n, is_sharded),
           is_sharded ? in_one_kernel : after_plain_packets(n, m, in_one_kernel));
  }
}

TEST_P(Traffic, OfTheFusedCallWhereOneRankOwnsTheOnlyRow) {
  constexpr std::size_t r = row_bytes + row_bytes / 2 + sizeof(float);
  Estimates estimates = fused_model(1, false, r);
  std::vector<detail::Traffic> expected =
      after_plain_packets(n, row_bytes,
                          {{2 * (n - 1) * row_bytes, 1},
                           {(n - 1) * (2 * row_bytes + row_bytes / 32), 2},
                           {(n - 1) * r, 6},
                           {(n - 1) * (row_bytes + row_scales), 6}});
  if (n == 3) {  // Their slices of one row are padded, which the estimate leaves out.
    estimates[1].reset();
    expected.erase(expected.begin() + 1);
  }
  expect(estimates, fused_call(1, false), expected);
}

INSTANTIATE_TEST_SUITE_P(, Traffic, testing::Values(2, 3, 4, 8), testing::PrintToStringParamName());

}  // namespace
}  // namespace ub::test

int main(int argc, char** argv) {
  ub::test::prepare_environment(1);
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
