#pragma once

#include "communicator/communicator_core.hpp"

namespace ub::detail {

/// As `make_call`, with the local kernels that a finalize or a first norm adds to the fused call.
void make_fused_call(CommunicatorCore& core, const RmsNormArguments& arguments,
                     const CallOptions& options, Stream stream);

}  // namespace ub::detail
