#pragma once

// All that the adapter sees of PyTorch: the stable interface of 2.11, whichever version builds it.

#define TORCH_TARGET_VERSION 0x020b000000000000
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>
#undef TORCH_TARGET_VERSION  // PyTorch's copy of fmt refuses to compile under it.
