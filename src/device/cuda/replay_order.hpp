#pragma once

#include <memory>

#include "device/cuda/context.hpp"

namespace ub::detail {

/// `earlier`, which may be null, stands for the work so far. `keeps_earlier` owns that event.
std::unique_ptr<ReplayOrder> cuda_replay_order(CudaContext& context, cudaEvent_t earlier,
                                               EventPointer keeps_earlier);

}  // namespace ub::detail
