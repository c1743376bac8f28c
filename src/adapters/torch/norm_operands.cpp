#include "adapters/torch/norm_operands.hpp"

#include <algorithm>
#include <utility>

#include "adapters/torch/choice.hpp"
#include "base/arithmetic.hpp"
#include "base/limits.hpp"

namespace ub::pytorch {

using detail::fail;

namespace {

/// The tensor that gives the call its dtype and its hidden size.
Operand leading_operand(const Group& group, const NormSource& source) {
  if (source.expert_rows.has_value() != source.row_indices.has_value()) {
    fail(ErrorCode::invalid_argument, "expert_rows and row_indices must be given together");
  }
  if (source.expert_rows) return {group, "expert_rows", *source.expert_rows};
  if (source.router_weights) {
    fail(ErrorCode::invalid_argument, "router_weights is given, but expert_rows is None");
  }
  if (!source.input) fail(ErrorCode::invalid_argument, "input and expert_rows are both None");
  return {group, "input", *source.input};
}

}  // namespace

NormOperands::NormOperands(Call& call, Operand leading) : call_(call), input_(std::move(leading)) {
  arguments_.type = input_.expect_type({DataType::f32, DataType::f16, DataType::bf16});
  arguments_.rows = input_.rows();
  arguments_.hidden = input_.shape().back();
}

NormOperands::NormOperands(Call& call, const Tensor& input)
    : NormOperands(call, Operand(call.group(), "input", input)) {
  arguments_.input = call.read(input_);
}

NormOperands::NormOperands(Call& call, const NormSource& source)
    : NormOperands(call, leading_operand(call.group(), source)) {
  if (source.row_indices) {
    set_finalize(*source.row_indices, source);
  } else {
    arguments_.input = call.read(input_);
  }
}

void NormOperands::set_finalize(const Tensor& row_indices, const NormSource& source) {
  const Operand indices(call_.group(), "row_indices", row_indices);
  indices.expect_type({DataType::i32});
  arguments_.rows = indices.rows();
  const std::int64_t top_k = indices.shape().back();
  if (top_k < 1 || top_k > detail::max_top_k) {
    indices.refuse(fmt::format("has the shape {}, but its last size must be from 1 to {}",
                               to_text(indices.shape()), detail::max_top_k));
  }
  finalized_shape_.assign(indices.shape().begin(), indices.shape().end());
  finalized_shape_.back() = input_.shape().back();

  arguments_.input = read("input", source.input, shape());
  arguments_.finalize = {.top_k = static_cast<int>(top_k),
                         .expert_rows = call_.read(input_),
                         .expert_row_count = static_cast<std::size_t>(input_.rows()),
                         .row_indices = static_cast<const std::int32_t*>(call_.read(indices))};
  if (!source.router_weights) return;
  const Operand weights(call_.group(), "router_weights", *source.router_weights);
  weights.expect(Dtype::of(DataType::f32), indices.shape());
  arguments_.finalize.weights = static_cast<const float*>(call_.read(weights));
}

void NormOperands::check_supported() const {
  if (const Support support = call_.communicator().supports(arguments_); !support) {
    input_.refuse(fmt::format("of the shape {} cannot be normed so: {}", to_text(input_.shape()),
                              support.why_not));
  }
}

const void* NormOperands::read(std::string_view name, const Optional& tensor,
                               ShapeView shape) const {
  if (!tensor) return nullptr;
  const Operand operand(call_.group(), name, *tensor);
  operand.expect(input_.dtype(), shape);
  return call_.read(operand);
}

void* NormOperands::write(std::string_view name, const Optional& tensor, ShapeView shape) const {
  if (!tensor) return nullptr;
  return Operand(call_.group(), name, *tensor).writable(input_.dtype(), shape);
}

void NormOperands::set_norm(const Tensor& weight, double epsilon, const Optional& residual,
                            const Optional& bias, bool one_plus_weight, bool sharded_residual) {
  arguments_.epsilon = static_cast<float>(epsilon);
  arguments_.one_plus_weight = one_plus_weight;
  arguments_.sharded_residual = sharded_residual;

  const ShapeView row = shape().last(1);
  const Operand weights(call_.group(), "weight", weight);
  arguments_.weight_is_f32 = weights.expect_type({arguments_.type, DataType::f32}) == DataType::f32;
  weights.expect_shape(row);
  arguments_.weight = call_.read(weights);
  arguments_.bias = read("bias", bias, row);
  arguments_.residual = read("residual", residual, residual_shape());
  has_residual_ = residual.has_value();
}

void NormOperands::set_pre_weight(const Optional& pre_weight) {
  arguments_.pre_weight = read("pre_weight", pre_weight, shape().last(1));
}

void NormOperands::set_quantization(std::string_view quantization, const Optional& global_scale,
                                    std::string_view scale_layout, bool power_of_two_scales) {
  arguments_.quantization = parse_choice<Quantization>("quantization", quantization);
  if (arguments_.quantization == Quantization::none) {
    fail(ErrorCode::invalid_argument, "quantization is 'none'; for that, use all_reduce_rms_norm");
  }
  arguments_.scale_layout = parse_choice<ScaleLayout>("scale_layout", scale_layout);
  arguments_.power_of_two_scales = power_of_two_scales;

  const bool is_needed = is_fp4() || arguments_.quantization == Quantization::fp8_static;
  if (is_needed != global_scale.has_value()) {
    fail(ErrorCode::invalid_argument, "global_scale {} for the quantization '{}'",
         is_needed ? "is needed" : "must be None", quantization);
  }
  if (!global_scale) return;
  const Operand scale(call_.group(), "global_scale", *global_scale);
  scale.expect_type({DataType::f32});
  if (scale.count() != 1) {
    scale.refuse(
        fmt::format("has the shape {}, but must have one element", to_text(scale.shape())));
  }
  arguments_.global_scale = static_cast<const float*>(call_.read(scale));
}

Shape NormOperands::residual_shape() const {
  if (!arguments_.sharded_residual) return {shape().begin(), shape().end()};
  const RowRange owned = call_.communicator().owned_rows(arguments_.rows);
  return {static_cast<std::int64_t>(owned.count), shape().back()};
}

Shape NormOperands::quantized_shape() const {
  Shape sizes(shape().begin(), shape().end());
  if (is_fp4()) sizes.back() /= 2;
  return sizes;
}

bool NormOperands::has_scale_columns() const {
  return arguments_.quantization == Quantization::fp8_per_group &&
         (arguments_.scale_layout == ScaleLayout::column_major ||
          arguments_.scale_layout == ScaleLayout::packed);
}

Shape NormOperands::scales_shape() const {
  const auto rows = static_cast<std::int64_t>(arguments_.rows);
  const std::int64_t hidden = shape().back();
  switch (arguments_.quantization) {
    case Quantization::fp8_per_token:
      return {rows, 1};
    case Quantization::fp8_per_group:
      if (arguments_.scale_layout != ScaleLayout::packed) return {rows, hidden / 128};
      return {rows, detail::divide_up<std::int64_t>(hidden / 128, 4)};
    case Quantization::nvfp4:
    case Quantization::mxfp8: {
      const std::int64_t groups = hidden / (is_fp4() ? 16 : 32);
      if (arguments_.scale_layout != ScaleLayout::swizzled) return {rows, groups};
      return {detail::round_up<std::int64_t>(rows, 128), detail::round_up<std::int64_t>(groups, 4)};
    }
    default:
      return {0};
  }
}

Dtype NormOperands::scales_dtype() const {
  if (is_fp4()) return Dtype::of(DataType::f8_e4m3);
  if (arguments_.quantization == Quantization::mxfp8) return {torch_dtype_float8_e8m0fnu()};
  return Dtype::of(arguments_.scale_layout == ScaleLayout::packed ? DataType::i32 : DataType::f32);
}

void NormOperands::set_output(const Optional& output) {
  arguments_.output = write("output", output, shape());
}

void NormOperands::set_residual_out(const Optional& residual_out) {
  arguments_.residual_out = write("residual_out", residual_out, residual_shape());
}

void NormOperands::set_quantized(const Tensor& quantized) {
  const Operand operand(call_.group(), "quantized", quantized);
  operand.expect_type({is_fp4() ? DataType::f4_e2m1 : DataType::f8_e4m3, DataType::u8});
  operand.expect_shape(quantized_shape());
  operand.expect_contiguous();
  arguments_.quantized = operand.data();
}

void NormOperands::set_scales(const Optional& scales) {
  if (!scales) {
    if (arguments_.quantization == Quantization::fp8_static) return;
    fail(ErrorCode::invalid_argument, "scales is None, but the quantization writes scales");
  }
  const Operand operand(call_.group(), "scales", *scales);
  if (is_fp4()) {
    operand.expect_type({DataType::f8_e4m3, DataType::u8});
  } else if (arguments_.quantization != Quantization::mxfp8 ||
             operand.dtype() != Dtype::of(DataType::u8)) {
    operand.expect_type(scales_dtype());
  }
  operand.expect_shape(scales_shape());
  if (operand.count() == 0) return;
  arguments_.scales = operand.data();
  if (!has_scale_columns()) {
    operand.expect_contiguous();
    return;
  }

  // The stride of a size of 1 means nothing.
  const std::int64_t rows = operand.shape()[0];
  const std::int64_t step = operand.shape()[1] == 1 ? rows : operand.strides()[1];
  if ((rows != 1 && operand.strides()[0] != 1) || step < rows) {
    operand.refuse(fmt::format(
        "has the strides {}, but {} needs (1, {} or more)", to_text(operand.strides()),
        arguments_.scale_layout == ScaleLayout::packed ? "packed" : "column_major", rows));
  }
  arguments_.scale_stride = step;
}

Tensor NormOperands::new_result(void*& pointer, Dtype dtype, ShapeView shape, Shape strides) const {
  Tensor result = call_.new_result(input_, dtype, shape, std::move(strides));
  pointer = result.numel() == 0 ? nullptr : result.data_ptr();
  return result;
}

Tensor NormOperands::new_output() { return new_result(arguments_.output, input_.dtype(), shape()); }

Tensor NormOperands::new_residual_out() {
  // Otherwise its shape would depend on the rank alone, which compile caches do not know of.
  if (arguments_.sharded_residual && !has_residual_) {
    fail(ErrorCode::invalid_argument, "residual is None, but sharded_residual needs one");
  }
  return new_result(arguments_.residual_out, input_.dtype(), residual_shape());
}

Tensor NormOperands::new_quantized() {
  return new_result(arguments_.quantized, Dtype::of(is_fp4() ? DataType::u8 : DataType::f8_e4m3),
                    quantized_shape());
}

Tensor NormOperands::new_scales() {
  const Shape sizes = scales_shape();
  if (!has_scale_columns()) return new_result(arguments_.scales, scales_dtype(), sizes);
  // DeepGEMM needs each column of packed scales to start at a multiple of 16 bytes.
  const std::int64_t step = arguments_.scale_layout == ScaleLayout::packed
                                ? detail::round_up<std::int64_t>(sizes[0], 4)
                                : std::max<std::int64_t>(sizes[0], 1);
  // Ranks must agree on the stride, so this one gives what `set_scales` would find.
  if (sizes[0] != 0 && sizes[1] != 1) arguments_.scale_stride = step;
  return new_result(arguments_.scales, scales_dtype(), sizes, {1, step});
}

void NormOperands::make_room_for_sums() {
  // Ranks must agree on whether there is an output, though only some may have a finalize.
  if (arguments_.sharded_residual) sums_ = new_output();
}

void NormOperands::launch() const {
  call_.agree_on(input_.dtype(), shape());
  call_.launch([&](Communicator& comm, Stream stream, const CallOptions& options) {
    comm.all_reduce_rms_norm(arguments_, stream, options);
  });
}

}  // namespace ub::pytorch
