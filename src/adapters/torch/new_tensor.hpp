#pragma once

#include "adapters/torch/operand.hpp"

namespace ub::pytorch {

enum class Home {
  heap,          ///< A full heap is an error.
  heap_if_room,  ///< Otherwise PyTorch's memory.
  pytorch,
};

/// Where the results of a call on `input` go: to the heap if it came from there. A program that
/// never asks for the heap thus gets only tensors that PyTorch owns.
Home home_beside(const Group& group, const Operand& input);

/// Uninitialised, on the group's device and PyTorch's current stream. `strides` may leave gaps but
/// no overlaps, and empty ones are contiguous.
Tensor new_tensor(Group& group, Home home, Dtype dtype, ShapeView shape, Shape strides = {});

/// Zeroes a contiguous tensor as bytes, since PyTorch cannot fill every dtype.
void fill_with_zeros(const Group& group, const Tensor& tensor);

}  // namespace ub::pytorch
