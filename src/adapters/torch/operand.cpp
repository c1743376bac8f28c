#include "adapters/torch/operand.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/asleep.hpp"
#include "base/fail.hpp"

namespace ub::pytorch {
namespace {

std::string name_of_gpu_or_host(int device) {
  return device < 0 ? "cpu" : fmt::format("cuda:{}", device);
}

}  // namespace

std::string to_text(ShapeView shape) {
  std::string sizes;
  for (const std::int64_t size : shape)
    sizes += fmt::format("{}{}", sizes.empty() ? "" : ", ", size);
  return fmt::format("({}{})", sizes, shape.size() == 1 ? "," : "");
}

Operand::Operand(const Group& group, std::string_view name, const Tensor& tensor)
    : name_(name), tensor_(tensor) {
  if (!tensor.defined()) refuse("is None, but must be a tensor");
  std::int32_t layout = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(tensor.get(), &layout));
  if (layout != aoti_torch_layout_strided()) refuse("must have the layout torch.strided");

  std::int32_t kind = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &kind));
  const bool is_cuda = kind == aoti_torch_device_type_cuda();
  const int device = is_cuda ? tensor.get_device_index() : -1;
  const bool is_known = is_cuda || kind == aoti_torch_device_type_cpu();
  if (!is_known || device != group.device()) {
    refuse(fmt::format("is on {}, but the group's manager is on {}",
                       is_known ? name_of_gpu_or_host(device) : "another kind of device",
                       name_of_gpu_or_host(group.device())));
  }

  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype_.code));
  const auto sizes = tensor.sizes();
  shape_ = {sizes.data(), sizes.size()};
  for (const std::int64_t size : shape_) count_ *= static_cast<std::size_t>(size);
  data_ = tensor.data_ptr();
  expect_storage();
  // An operator may copy it before the communicator sees the call.
  if (is_asleep_at(data_)) detail::fail_in_sleeping_heap(name_);
}

/// Offloading frees a tensor by resizing its storage, which leaves the shape as it was.
void Operand::expect_storage() const {
  if (count() == 0) return;
  const std::int64_t offset = tensor_.storage_offset();
  const ShapeView steps = strides();
  std::int64_t last = offset;
  for (std::size_t i = 0; i < shape_.size(); ++i) last += (shape_[i] - 1) * steps[i];
  const auto size = static_cast<std::int64_t>(dtype_.size());
  std::int64_t held = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor_.get(), &held));
  if (reinterpret_cast<std::intptr_t>(data()) == offset * size) held = 0;  // It starts at null.
  if (held >= (last + 1) * size) return;
  refuse(fmt::format("has a storage of {} bytes, but its shape {} needs {}; was it freed?", held,
                     to_text(shape_), (last + 1) * size));
}

void Operand::expect_contiguous() const {
  if (is_contiguous()) return;
  refuse(fmt::format("must be contiguous, but has the shape {} and the strides {}", to_text(shape_),
                     to_text(strides())));
}

ShapeView Operand::strides() const {
  std::int64_t* strides = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor_.get(), &strides));
  return {strides, shape_.size()};
}

std::int64_t Operand::rows() const {
  expect_dimensions();
  return std::accumulate(shape_.begin(), shape_.end() - 1, std::int64_t{1}, std::multiplies());
}

ShapeView Operand::row_shape() const {
  expect_dimensions();
  return shape_.subspan(1);
}

std::size_t Operand::row_count() const {
  const ShapeView row = row_shape();
  return std::accumulate(row.begin(), row.end(), std::size_t{1}, std::multiplies());
}

Shape Operand::with_first_size(std::int64_t size) const {
  expect_dimensions();
  Shape shape(shape_.begin(), shape_.end());
  shape.front() = size;
  return shape;
}

DataType Operand::expect_type(std::initializer_list<DataType> types) const {
  const auto* found = std::ranges::find(types, dtype_, Dtype::of);
  if (found != types.end()) return *found;
  std::string names;
  for (const DataType type : types) {
    const std::string name = Dtype::of(type).name();
    if (!names.ends_with(name)) names += (names.empty() ? "" : " or ") + name;
  }
  refuse(fmt::format("has the dtype {}, but must have {}", dtype_.name(), names));
}

void Operand::expect_type(Dtype dtype) const {
  if (dtype_ == dtype) return;
  refuse(fmt::format("has the dtype {}, but must have {}", dtype_.name(), dtype.name()));
}

void Operand::expect_shape(ShapeView shape) const {
  if (std::ranges::equal(shape_, shape)) return;
  refuse(fmt::format("has the shape {}, but must have {}", to_text(shape_), to_text(shape)));
}

void Operand::expect(Dtype dtype, ShapeView shape) const {
  expect_type(dtype);
  expect_shape(shape);
}

void* Operand::writable(Dtype dtype, ShapeView shape) const {
  expect(dtype, shape);
  expect_contiguous();
  return data();
}

void Operand::expect_dimensions() const {
  if (shape_.empty()) refuse("has the shape (), but must have at least one dimension");
}

void Operand::refuse(std::string_view complaint) const {
  detail::fail(ErrorCode::invalid_argument, "{} {}", name_, complaint);
}

std::vector<Operand> operands_of(const Group& group, std::string_view name,
                                 const std::vector<Tensor>& tensors) {
  std::vector<Operand> operands;
  operands.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    operands.emplace_back(group, fmt::format("{}[{}]", name, operands.size()), tensor);
  }
  return operands;
}

Elements reduced(const Operand& input, std::size_t count) {
  using enum DataType;
  return {count, input.expect_type(
                     {f32, f16, bf16, f64, f8_e4m3, f8_e5m2, i8, i32, i64, u8, u32, u64, boolean})};
}

Elements moved(const Operand& input, std::size_t count) {
  const auto type = input.dtype().data_type();
  return type ? Elements{count, *type} : Elements{count * input.dtype().size(), DataType::u8};
}

}  // namespace ub::pytorch
