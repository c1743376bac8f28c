#pragma once

#include "collectives/description.hpp"
#include "collectives/reduce/all_reduce.hpp"
#include "collectives/rms_norm/finalize.hpp"
#include "collectives/rms_norm/internode.hpp"
#include "collectives/rms_norm/local_norm.hpp"
#include "collectives/rms_norm/one_shot_packets.hpp"
#include "collectives/rms_norm/packets.hpp"
#include "collectives/rms_norm/two_norms.hpp"
#include "collectives/rms_norm/two_shot.hpp"
#include "collectives/rms_norm/two_shot_residual.hpp"

namespace ub::detail::collective {

/// The fused call: an all-reduce, and then bias, residual, RMSNorm and quantisation.
struct AllReduceRmsNorm {
  static constexpr Traits traits{
      .name = "all_reduce_rms_norm", .size = Size::rows, .reduced_types = float_types};

  struct Arguments {
    const RmsNormArguments& norm;
    CallOptions options{};
  };
  using Parameters = NormCall;
  using KernelAcrossNodes = InternodeKernel<NormResults>;

  static Support check(const Arguments& call, int ranks);
  static Partition set_sizes(NormCall& call, const Arguments& arguments, int rank, int ranks);
  static Signature bind(CallBuilder& builder, NormCall& call, const Arguments& arguments);
  static Signature::Fields fields_of(const Signature& signature);
  /// The words for the `details` of a bad index that the finalize has found.
  static std::string explain(const Signature& signature,
                             std::span<const Word, field::signature> details);

  /// communicator/fused_call.cpp launches these around the call's own kernels, where it needs them.
  using LocalKernels = List<FinalizeKernel, TwoNormsKernel>;

  /// For few rows: the all-reduce's algorithm `S`, and then a second kernel.
  template <class S>
  struct SumThenNorm {
    using Sum = S;
    using Kernel = LocalNormKernel;
    static std::optional<Estimate> estimate(const NormCall& call, int ranks);
    static void plan(NormCall& call, const Planner& planner);
    /// Gives the all-reduce's parameters, and leaves the second kernel's in the signed `call`.
    static ReduceCall split_off_sum(NormCall& call);
  };
  using OneShotThenNorm = SumThenNorm<AllReduce::OneShot>;
  using TwoStepsThenNorm = SumThenNorm<AllReduce::TwoSteps>;

  /// These two serve the few rows that LocalNormKernel does not take, as with a sharded residual.
  struct OneShot {
    using Kernel = NormOneShotKernel;
    static std::optional<Estimate> estimate(const NormCall& call, int ranks);
    static void plan(NormCall& call, const Planner& planner);
  };

  struct TwoSteps {
    using Kernel = NormPacketKernel;
    static std::optional<Estimate> estimate(const NormCall& call, int ranks);
    static void plan(NormCall& call, const Planner& planner);
  };

  /// Each rank norms only its own rows, and sends all of their outputs.
  struct TwoShot {
    using Kernel = NormTwoShotKernel;
    static Estimate estimate(const NormCall& call, int ranks);
    static void plan(NormCall& call, const Planner& planner);
  };

  /// For outputs that are larger than the input, as they are with a whole residual.
  struct TwoShotOfResidual {
    using Kernel = NormResidualKernel;
    static Estimate estimate(const NormCall& call, int ranks);
    static void plan(NormCall& call, const Planner& planner);
  };

  /// Of two that cost the same, the first is taken.
  using Algorithms =
      List<OneShotThenNorm, TwoStepsThenNorm, OneShot, TwoSteps, TwoShot, TwoShotOfResidual>;
};

/// The elements that share a scale, or 0 where no scales are written.
std::size_t group_size(const RmsNormArguments& arguments);
bool has_byte_scales(const RmsNormArguments& arguments);

}  // namespace ub::detail::collective
