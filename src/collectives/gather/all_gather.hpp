#pragma once

#include "collectives/gather/packets.hpp"
#include "collectives/gather/two_shot.hpp"
#include "collectives/plain.hpp"

namespace ub::detail::collective {

/// Every rank gets all ranks' parts, which are equal.
struct AllGather : Plain<AllGather, GatherCall> {
  static constexpr Traits traits{
      .name = "all_gather", .id = Collective::all_gather, .input = Holds::part};

  using Algorithms =
      List<OneExchange<GatherPacketKernel>, TwoShotOfParts<RoundsKernel<Moving<>, GatherSteps>>>;
};

/// The same for the rows of a matrix, of which ranks may own one more or less than each other.
struct AllGatherRows : Plain<AllGatherRows, GatherCall> {
  static constexpr Traits traits{.name = "all_gather_rows",
                                 .tuning_key = "all_gather",
                                 .input = Holds::part,
                                 .size = Size::rows};

  using Algorithms = AllGather::Algorithms;
};

/// The same for parts whose sizes the caller gives.
struct AllGatherV : Plain<AllGatherV, GatherCall> {
  static constexpr Traits traits{
      .name = "all_gather_v", .tuning_key = "", .input = Holds::part, .size = Size::counts};

  using Algorithms = AllGather::Algorithms;
};

}  // namespace ub::detail::collective
