#pragma once

// Header-only, for DLPack 0.6 and later.

#include <dlpack/dlpack.h>

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include <userbuffers/tensor.hpp>

namespace ub {
namespace detail {

inline DLDataType dlpack_type(DataType type) {
  // The codes are part of DLPack's ABI, and older headers have no names for the later ones.
  constexpr DLDataType by_value[] = {
      {kDLFloat, 32, 1}, {kDLFloat, 16, 1}, {kDLBfloat, 16, 1}, {kDLFloat, 64, 1}, {kDLInt, 32, 1},
      {kDLInt, 64, 1},   {kDLInt, 8, 1},    {kDLUInt, 8, 1},    {10, 8, 1},  // kDLFloat8_e4m3fn
      {12, 8, 1},                                                            // kDLFloat8_e5m2
      {17, 4, 1},  // kDLFloat4_e2m1fn, packed
      {6, 8, 1},   // kDLBool
      {kDLUInt, 32, 1},  {kDLUInt, 64, 1}};
  return by_value[static_cast<int>(type)];
}

template <class Managed>
Managed* export_tensor(Tensor&& tensor) {
  struct Export {
    std::vector<std::int64_t> shape;
    std::vector<std::int64_t> strides;
    Tensor tensor;
    Managed managed;
  };
  // NOLINTBEGIN(bugprone-invalid-enum-default-initialization): the device is set below
  auto* owner = new Export{{tensor.shape().begin(), tensor.shape().end()},
                           {tensor.strides().begin(), tensor.strides().end()},
                           std::move(tensor),
                           {}};
  // NOLINTEND(bugprone-invalid-enum-default-initialization)
  const Tensor& held = owner->tensor;
  DLTensor& view = owner->managed.dl_tensor;
  view.data = held.data();
  view.device = {held.device() < 0 ? kDLCPU : kDLCUDA, std::max(held.device(), 0)};
  view.ndim = static_cast<int>(owner->shape.size());
  view.dtype = dlpack_type(held.type());
  view.shape = owner->shape.data();
  view.strides = owner->strides.data();
  if (held.type() == DataType::f4_e2m1 && view.ndim > 0 && owner->shape.back() % 2 == 0) {
    view.dtype.lanes = 2;
    owner->shape.back() /= 2;
    for (std::int64_t& stride : owner->strides) stride = std::max<std::int64_t>(stride / 2, 1);
  }
  owner->managed.manager_ctx = owner;
  owner->managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->manager_ctx); };
  return &owner->managed;
}

}  // namespace detail

/// Hands the tensor to a consumer such as `at::fromDLPack`. Its deleter drops the region, on any
/// thread. If the consumer works on another stream, call `tensor.region().mark_used` first. Rows of
/// an even number of 4-bit values go as pairs, the only form that PyTorch takes.
[[nodiscard]] inline DLManagedTensor* to_dlpack(Tensor&& tensor) {
  return detail::export_tensor<DLManagedTensor>(std::move(tensor));
}

#ifdef DLPACK_MAJOR_VERSION
/// The same, in the versioned form of DLPack 1.
[[nodiscard]] inline DLManagedTensorVersioned* to_dlpack_versioned(Tensor&& tensor) {
  auto* managed = detail::export_tensor<DLManagedTensorVersioned>(std::move(tensor));
  managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  return managed;
}
#endif

}  // namespace ub
