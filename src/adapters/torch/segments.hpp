#pragma once

// The two C functions through which a torch.cuda.MemPool takes its segments from a group's heap.

#include <cstddef>
#include <memory>

#include "adapters/torch/group.hpp"

namespace ub::pytorch {

struct SegmentFunctions {
  void* (*allocate)(std::size_t bytes, int device, CUstream_st* stream);
  void (*free)(void* segment, std::size_t bytes, int device, CUstream_st* stream);
};

/// They do not keep the group alive. Segments outlive it, and can still be freed.
SegmentFunctions segment_functions(const std::shared_ptr<Group>& group);

}  // namespace ub::pytorch
