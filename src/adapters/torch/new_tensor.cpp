#include "adapters/torch/new_tensor.hpp"

#include <algorithm>
#include <utility>

#include "base/fail.hpp"

namespace ub::pytorch {
namespace {

std::size_t bytes_of(Dtype dtype, ShapeView shape) {
  auto bytes = static_cast<std::int64_t>(dtype.size());
  for (const std::int64_t size : shape) {
    // Sizes of 0 count as 1, as they do in the strides.
    if (size < 0 || __builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes)) {
      detail::fail(ErrorCode::invalid_argument, "shape is {}, which {}", to_text(shape),
                   size < 0 ? "has a negative size" : "overflows 64 bits");
    }
  }
  return std::ranges::count(shape, 0) == 0 ? static_cast<std::size_t>(bytes) : 0;
}

Shape contiguous_strides(ShapeView shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t i = shape.size(); i > 1; --i) {
    strides[i - 2] = strides[i - 1] * std::max<std::int64_t>(shape[i - 1], 1);
  }
  return strides;
}

/// The bytes that a tensor covers, with the gap after its last row or column.
std::size_t bytes_with_gaps(Dtype dtype, ShapeView shape, ShapeView strides) {
  std::int64_t elements = 1;
  for (std::size_t i = 0; i < shape.size(); ++i)
    elements = std::max(elements, shape[i] * strides[i]);
  return elements * dtype.size();
}

std::int32_t kind_of(int device) {
  return device < 0 ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
}

void drop_region(void* /*data*/, void* region) { delete static_cast<Region*>(region); }

}  // namespace

Home home_beside(const Group& group, const Operand& input) {
  return group.manager().find(input.data()) ? Home::heap_if_room : Home::pytorch;
}

Tensor new_tensor(Group& group, Home home, Dtype dtype, ShapeView shape, Shape strides) {
  std::size_t bytes = bytes_of(dtype, shape);
  if (strides.empty()) {
    strides = contiguous_strides(shape);
  } else if (bytes != 0) {
    bytes = bytes_with_gaps(dtype, shape, strides);
  }
  Region region;
  if (home != Home::pytorch) {
    const WhenFull when_full = home == Home::heap ? WhenFull::fail : WhenFull::empty;
    region = group.heap()->allocate(bytes, group.stream(), {.when_full = when_full});
  }

  const int device = group.device();
  const std::int32_t kind = kind_of(device);
  AtenTensorHandle handle = nullptr;
  if (void* data = region.data()) {
    TORCH_ERROR_CODE_CHECK(torch_from_blob(
        data, std::ssize(shape), shape.data(), strides.data(), 0, dtype.code, kind, device, &handle,
        aoti_torch_layout_strided(), nullptr, 0, drop_region, new Region(std::move(region))));
  } else if (aoti_torch_empty_strided(std::ssize(shape), shape.data(), strides.data(), dtype.code,
                                      kind, device, &handle) != AOTI_TORCH_SUCCESS) {
    detail::fail(ErrorCode::out_of_memory, "PyTorch could not allocate a result of {} bytes",
                 bytes);
  }
  return Tensor(handle);
}

void fill_with_zeros(const Group& group, const Tensor& tensor) {
  const Operand operand(group, "the result", tensor);
  const auto size = static_cast<std::int64_t>(bytes_of(operand.dtype(), operand.shape()));
  if (size == 0) return;
  constexpr std::int64_t stride = 1;
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(
      operand.data(), 1, &size, &stride, 0, aoti_torch_dtype_uint8(), kind_of(group.device()),
      group.device(), &handle));
  Tensor bytes(handle);
  torch::stable::zero_(bytes);
}

}  // namespace ub::pytorch
