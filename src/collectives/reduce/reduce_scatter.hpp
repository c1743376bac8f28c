#pragma once

#include "collectives/plain.hpp"
#include "collectives/reduce/sliced_packets.hpp"
#include "collectives/reduce/two_shot.hpp"

namespace ub::detail::collective {

/// Each rank gets its own part of the sum. Both algorithms are the first half of an all-reduce.
struct ReduceScatter : Plain<ReduceScatter, ReduceCall> {
  static constexpr Traits traits{.name = "reduce_scatter",
                                 .id = Collective::reduce_scatter,
                                 .output = Holds::part,
                                 .reduced_types = reducible_types};

  using Algorithms = List<OneExchange<SlicedPacketKernel>, TwoShotOfParts<TwoShotReduceKernel>>;
};

/// The same for parts whose sizes the caller gives.
struct ReduceScatterV : Plain<ReduceScatterV, UnevenReduceCall> {
  static constexpr Traits traits{.name = "reduce_scatter_v",
                                 .tuning_key = "",
                                 .output = Holds::part,
                                 .size = Size::counts,
                                 .reduced_types = reducible_types};

  using Algorithms = List<TwoShotOfParts<UnevenReduceKernel>>;
};

}  // namespace ub::detail::collective
