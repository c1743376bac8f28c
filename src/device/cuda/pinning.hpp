#pragma once

#include "device/cuda/context.hpp"

namespace ub::detail {

/// In the current context. The second may wait for the device.
void pin(const Memory& memory);
void unpin(const Memory& memory);

/// See MemoryDriver::pin.
MemoryPointer pinned(CudaContext& context, const MemoryPointer& memory);

/// The NUMA node nearest to a GPU, or -1.
int numa_node_of(int ordinal);

}  // namespace ub::detail
