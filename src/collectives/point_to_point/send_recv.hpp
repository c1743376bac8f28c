#pragma once

#include "collectives/description.hpp"
#include "collectives/point_to_point/kernel.hpp"

namespace ub::detail::collective {

/// Any number of sends and receives. communicator/transfers.cpp makes its calls, since a call also
/// carries the requests that are open.
struct SendRecv {
  static constexpr Traits traits{.name = "sendrecv", .tuning_key = "", .size = Size::counts};

  using Parameters = SendRecvCall;
  using Kernel = SendRecvKernel;

  static Signature::Fields fields_of(const Signature& signature) {
    return {{"count", std::to_string(signature.count)}};
  }
};

}  // namespace ub::detail::collective
