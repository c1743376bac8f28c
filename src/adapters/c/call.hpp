#pragma once

// What the C calls that exchange data have in common: their options, and counting a refusal.

#include "adapters/c/boundary.hpp"

namespace ub::detail::c {

inline CallOptions call_options(const ub_call_options* given) {
  const ub_call_options options = read_struct(given, "the call's options");
  CallOptions result{.op = static_cast<ReduceOp>(options.op),
                     .tag = options.tag,
                     .shape_digest = options.shape_digest};
  if (result.op == ReduceOp::premul_sum || options.scale != 0) result.scale = options.scale;
  return result;
}

/// Runs `call(comm, options)`.
template <class Call>
ub_status collective(ub_communicator* communicator, Stream stream, const ub_call_options* given,
                     Call call) {
  return guarded([&] {
    call(unwrap(communicator),
         or_refuse(communicator, stream, [&] { return call_options(given); }));
  });
}

/// For a method that takes `arguments`, and then the stream and the options.
template <auto Method>
ub_status plain(ub_communicator* communicator, Stream stream, const ub_call_options* given,
                auto... arguments) {
  return collective(communicator, stream, given,
                    [&](Communicator& comm, const CallOptions& options) {
                      (comm.*Method)(arguments..., stream, options);
                    });
}

}  // namespace ub::detail::c
