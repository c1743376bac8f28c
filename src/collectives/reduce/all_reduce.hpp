#pragma once

#include "collectives/plain.hpp"
#include "collectives/reduce/one_shot_packets.hpp"
#include "collectives/reduce/sliced_packets.hpp"
#include "collectives/reduce/two_shot.hpp"

namespace ub::detail::collective {

/// Every rank gets the sum of all ranks' inputs.
struct AllReduce : Plain<AllReduce, ReduceCall> {
  static constexpr Traits traits{
      .name = "all_reduce", .id = Collective::all_reduce, .reduced_types = reducible_types};

  /// For the smallest messages: on the GPU, up to 32 KiB at 8 ranks and 1 MiB at 2.
  using OneShot = OneExchange<OneShotKernel>;

  /// A reduce-scatter and an all-gather, both by packets.
  struct TwoSteps {
    using Kernel = SlicedPacketKernel;
    static std::optional<Estimate> estimate(const ReduceCall& call, int ranks) {
      if (ranks <= 2) return std::nullopt;  // They would send as much as in one shot.
      const std::size_t payload = 2 * call.bytes * (ranks - 1) / ranks;
      Estimate estimate = Estimate::by_packets({payload, 2}, 2 * slice(call, ranks));
      // With many peers, all that one multiprocessor has to move sets the limit.
      constexpr std::size_t most_payload_of_a_block = 32 << 10;
      estimate.blocks = most(estimate.blocks, divide_up(payload, most_payload_of_a_block));
      return estimate;
    }
    static void plan(ReduceCall& call, const Planner& planner) {
      call.plan = planner.by_packets(slice(call, planner.world_size));
    }
    static std::size_t slice(const ReduceCall& call, int ranks) {
      return divide_up(call.bytes, ranks * cut_bytes) * cut_bytes;
    }
  };

  struct TwoShot {
    using Kernel = TwoShotReduceKernel;
    static Estimate estimate(const ReduceCall& call, int ranks) {
      return Estimate::in_two_shots({2 * ((ranks - 1) * call.bytes / ranks), trips_to_move_twice});
    }
    static void plan(ReduceCall& call, const Planner& planner) {
      call.plan = planner.in_two_shots(call.bytes, Slicer::among(planner.world_size));
      call.plan.overwrites_staged_inputs = !planner.sizing.has_links;
    }
  };

  using Algorithms = List<OneShot, TwoSteps, TwoShot>;
};

}  // namespace ub::detail::collective
