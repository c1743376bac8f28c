#pragma once

// For the checks of what a call asks for, which `supports` and the calls share.

#include <utility>

#include <userbuffers/communicator.hpp>

#include "base/format.hpp"
#include "base/names.hpp"

namespace ub::detail {

template <class... Args>
Support refuse(fmt::format_string<Args...> format, Args&&... args) {
  return {fmt::format(format, std::forward<Args>(args)...)};
}

inline Support judge_no_scale(const CallOptions& options) {
  if (options.scale == 1) return {};
  return refuse("a scale of {} is only for the op premul_sum", options.scale);
}

inline Support judge_no_op(const CallOptions& options) {
  if (options.op == ReduceOp::sum) return judge_no_scale(options);
  return refuse("the op {} is only for a plain reduction, such as all_reduce", name_of(options.op));
}

inline void require(const Support& support) {
  if (!support) throw Error(ErrorCode::invalid_argument, support.why_not);
}

inline Support judge_rank(std::string_view argument, int rank, int world_size) {
  if (rank >= 0 && rank < world_size) return {};
  return refuse("{} {} is not from 0 to {}", argument, rank, world_size - 1);
}

}  // namespace ub::detail
