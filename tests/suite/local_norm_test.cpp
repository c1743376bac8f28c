// The fused call as a plain all-reduce and a second kernel.

#include "support/norm_trial.hpp"
#include "support/prepared.hpp"
#include "support/worlds.hpp"

namespace ub::test {
namespace {

using Fused = detail::collective::AllReduceRmsNorm;

std::vector<NormAlgorithm> with_a_second_kernel(const Rank& rank) {
  std::vector<NormAlgorithm> all{
      {Algorithm::packet, Fused::Algorithms::index_of<Fused::OneShotThenNorm>()}};
  if (rank.size() > 2)
    all.push_back({Algorithm::packet, Fused::Algorithms::index_of<Fused::TwoStepsThenNorm>()});
  return all;
}

bool has_a_second_kernel(const Communicator& comm, const NormTrial& trial) {
  return prepared<Fused>(comm, {trial.arguments()}).launch.leading_sum.has_value();
}

NormCase rows_of(std::size_t rows, std::size_t bytes, DataType type = DataType::bf16) {
  return {{.rows = rows, .hidden = bytes / width_of(type), .type = type, .epsilon = 1e-5F}};
}

TEST_P(Peers, EveryVariantOfTheSecondKernelMatchesTheReference) {
  if (GetParam().spans_nodes()) GTEST_SKIP() << "it is an algorithm within a node";
  run([](const Rank& rank) {
    auto manager = rank.manager();
    std::uint64_t variety = 0;
    const auto algorithms = with_a_second_kernel(rank);
    std::vector<Communicator> comms;
    comms.reserve(algorithms.size());
    for (const NormAlgorithm algorithm : algorithms) {
      detail::Sizing sizing = rank.cramped_sizing();
      sizing.packet_capacity = 128 << 10;
      comms.push_back(algorithm.communicator(manager, sizing));
    }
    for (const DataType type : detail::float_types) {
      // Some of a GPU's workers have no strip, or no second one.
      for (const std::size_t row_bytes : {2560, 14336}) {
        for (NormCase one : rows_of(5, row_bytes, type).in_every_quantization()) {
          one.seed = ++variety;
          one.has_residual = variety % 5 != 0;
          one.has_residual_out = variety % 7 != 0;
          one.form.one_plus_weight = variety % 3 == 0;
          // Rank 0 has the variant for unaligned buffers.
          NormTrial trial(rank, manager, one,
                          NormPlacing::mixed(rank, variety, rank.index() == 0 ? 4 : 0));
          Communicator& comm = comms[variety % comms.size()];
          EXPECT_TRUE(has_a_second_kernel(comm, trial));
          EXPECT_TRUE(trial.run(comm));
        }
      }
    }
  });
}

TEST_P(Peers, TheSecondKernelPoisonsTheOutputsOfAFailedAllReduceAndOfLaterCalls) {
  if (GetParam().spans_nodes()) GTEST_SKIP() << "it is an algorithm within a node";
  run([](const Rank& rank) {
    const auto algorithms = with_a_second_kernel(rank);
    std::size_t turn = 0;
    for (NormCase one : rows_of(7, 1024).in_every_quantization()) {
      auto manager = rank.manager(2 << 20);
      auto comm = algorithms[++turn % algorithms.size()].communicator(manager);
      one.form.scale_stride = 0;  // Nothing writes the gaps of a larger one.
      const NormTrial agreed(rank, manager, one);
      if (rank.is_last()) one.form.epsilon = 1e-6F;
      const NormTrial trial(rank, manager, one);
      EXPECT_TRUE(has_a_second_kernel(comm, trial));
      bool is_queued = false;
      const auto calls = [&] {
        trial.enqueue(comm);
        agreed.enqueue(comm);
        is_queued = true;
        comm.synchronize(rank.stream());
      };
      EXPECT_TRUE(fails(calls, ErrorCode::mismatch, {"the epsilon"}));
      EXPECT_TRUE(trial.outputs_are_nan());
      if (is_queued) {
        EXPECT_TRUE(agreed.outputs_are_nan());
      }
    }
  });
}

TEST_P(GpuPeers, TheSecondKernelSeesWhatAKernelThatStartedEarlyHasWritten) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    NormCase one = rows_of(2, 8192);
    one.form.quantization = Quantization::fp8_static;
    NormTrial trial(rank, manager, one);
    EXPECT_TRUE(trial.run(comm));
    const RmsNormArguments arguments = trial.arguments();
    for (const auto& [operand, bytes] :
         {std::pair<const void*, std::size_t>{arguments.weight, 8192},
          {arguments.residual, 2 * 8192},
          {arguments.global_scale, sizeof(float)}}) {
      const auto right = rank.ordinary(bytes);
      const auto wrong = rank.ordinary(bytes);
      rank.upload(right.get(), rank.download(operand, bytes));
      rank.upload(wrong.get(), Bytes(bytes, std::byte{0x40}));
      const gpu::Graph graph =
          gpu::capture(rank.stream(), [&, to = const_cast<void*>(operand), size = bytes] {
            for (const void* from : {wrong.get(), right.get()}) {
              gpu::copy_with_dependent_launch(to, from, size, rank.stream());
              trial.enqueue(comm);
            }
          });
      for (int replay = 0; replay < 5; ++replay) {
        graph(rank.stream());
        comm.synchronize(rank.stream());
        EXPECT_TRUE(trial.verify());
      }
    }
  });
}

}  // namespace
}  // namespace ub::test
