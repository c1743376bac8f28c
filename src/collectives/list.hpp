#pragma once

// The list of collectives. Each is a struct that describes one, as collectives/description.hpp
// says. CONTRIBUTING.md has the steps to add another.

#include "base/fail.hpp"
#include "collectives/all_to_all/all_to_all.hpp"
#include "collectives/gather/all_gather.hpp"
#include "collectives/gather/barrier.hpp"
#include "collectives/gather/broadcast.hpp"
#include "collectives/gather/gather.hpp"
#include "collectives/gather/scatter.hpp"
#include "collectives/moe/moe.hpp"
#include "collectives/point_to_point/send_recv.hpp"
#include "collectives/reduce/all_reduce.hpp"
#include "collectives/reduce/reduce.hpp"
#include "collectives/reduce/reduce_scatter.hpp"
#include "collectives/rms_norm/all_reduce_rms_norm.hpp"

namespace ub::detail {

/// A new one goes last: a tuning table's checksum follows this order.
using Collectives =
    List<collective::AllReduce, collective::ReduceScatter, collective::AllGather,
         collective::Broadcast, collective::Barrier, collective::AllGatherRows,
         collective::AllReduceRmsNorm, collective::Reduce, collective::Gather, collective::Scatter,
         collective::AllToAll, collective::AllToAllV, collective::SendRecv, collective::Dispatch,
         collective::Combine, collective::AllGatherV, collective::ReduceScatterV>;

template <class C>
inline constexpr auto operation_of = static_cast<Operation>(Collectives::index_of<C>());
/// A collective's other description, for use across nodes, names the one that is in the list.
template <class C>
  requires requires { typename C::Listed; }
inline constexpr auto operation_of<C> = operation_of<typename C::Listed>;

/// The dispatch: calls `visit(C{})` with the collective of an operation.
template <class Visit>
void with_collective(Operation operation, Visit visit) {
  if (!Collectives::visit(static_cast<std::size_t>(operation), visit)) {
    fail(ErrorCode::invalid_argument, "{} is no collective", static_cast<int>(operation));
  }
}

}  // namespace ub::detail
