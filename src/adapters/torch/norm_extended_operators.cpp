// The fused call with a first norm or a finalize. These are operators of their own, because every
// argument in a schema costs each eager call time, even if it is left out.

#include "adapters/torch/norm_extended_operators.hpp"

#include <tuple>

#include "adapters/torch/norm_operands.hpp"

namespace ub::pytorch {
namespace {

using Optional = NormOperands::Optional;

std::tuple<Tensor, Tensor> norm(Call& call, const Optional& input, const Tensor& weight,
                                double epsilon, const Optional& residual, const Optional& bias,
                                const Optional& pre_weight, const Optional& expert_rows,
                                const Optional& row_indices, const Optional& router_weights,
                                bool one_plus_weight, bool sharded_residual) {
  const NormSource source{input, expert_rows, row_indices, router_weights};
  return NormOperands::run(call, source, [&](NormOperands& operands) {
    operands.set_norm(weight, epsilon, residual, bias, one_plus_weight, sharded_residual);
    operands.set_pre_weight(pre_weight);
    return std::tuple{operands.new_output(), operands.new_residual_out()};
  });
}

void norm_out(Call& call, const Optional& input, const Tensor& output, const Tensor& weight,
              double epsilon, const Optional& residual, const Optional& residual_out,
              const Optional& bias, const Optional& pre_weight, const Optional& expert_rows,
              const Optional& row_indices, const Optional& router_weights, bool one_plus_weight,
              bool sharded_residual) {
  const NormSource source{input, expert_rows, row_indices, router_weights};
  NormOperands::run(call, source, [&](NormOperands& operands) {
    operands.set_norm(weight, epsilon, residual, bias, one_plus_weight, sharded_residual);
    operands.set_pre_weight(pre_weight);
    operands.set_output(output);
    operands.set_residual_out(residual_out);
    return std::tuple();
  });
}

std::tuple<Tensor, Tensor, Tensor> quantize(
    Call& call, const Optional& input, const Tensor& weight, double epsilon,
    const Text& quantization, const Optional& residual, const Optional& bias,
    const Optional& global_scale, const Optional& pre_weight, const Optional& expert_rows,
    const Optional& row_indices, const Optional& router_weights, bool one_plus_weight,
    bool sharded_residual, const Text& scale_layout, bool power_of_two_scales) {
  const NormSource source{input, expert_rows, row_indices, router_weights};
  return NormOperands::run(call, source, [&](NormOperands& operands) {
    operands.set_norm(weight, epsilon, residual, bias, one_plus_weight, sharded_residual);
    operands.set_pre_weight(pre_weight);
    operands.set_quantization(quantization.value, global_scale, scale_layout.value,
                              power_of_two_scales);
    operands.make_room_for_sums();
    return std::tuple{operands.new_quantized(), operands.new_scales(), operands.new_residual_out()};
  });
}

void quantize_out(Call& call, const Optional& input, const Tensor& quantized,
                  const Optional& scales, const Tensor& weight, double epsilon,
                  const Text& quantization, const Optional& residual, const Optional& residual_out,
                  const Optional& output, const Optional& bias, const Optional& global_scale,
                  const Optional& pre_weight, const Optional& expert_rows,
                  const Optional& row_indices, const Optional& router_weights, bool one_plus_weight,
                  bool sharded_residual, const Text& scale_layout, bool power_of_two_scales) {
  const NormSource source{input, expert_rows, row_indices, router_weights};
  NormOperands::run(call, source, [&](NormOperands& operands) {
    operands.set_norm(weight, epsilon, residual, bias, one_plus_weight, sharded_residual);
    operands.set_pre_weight(pre_weight);
    operands.set_quantization(quantization.value, global_scale, scale_layout.value,
                              power_of_two_scales);
    operands.set_quantized(quantized);
    operands.set_scales(scales);
    operands.set_residual_out(residual_out);
    operands.set_output(output);
    return std::tuple();
  });
}

}  // namespace

void add_extended_norms(CollectiveOperators& operators, const std::string& options,
                        const std::string& scale_options) {
  const std::string more =
      "Tensor? pre_weight=None, Tensor? expert_rows=None, Tensor? row_indices=None, "
      "Tensor? router_weights=None, ";
  operators.add<norm>(
      "all_reduce_rms_norm_extended",
      "Tensor? input, Tensor weight, float epsilon, Tensor? residual=None, Tensor? bias=None, " +
          more + options,
      "(Tensor, Tensor)");
  operators.add_out<norm_out>(
      "all_reduce_rms_norm_extended_out",
      "Tensor? input, Tensor(a!) output, Tensor weight, float epsilon, Tensor? residual=None, "
      "Tensor(b!)? residual_out=None, Tensor? bias=None, " +
          more + options);
  operators.add<quantize>("all_reduce_rms_norm_quantize_extended",
                          "Tensor? input, Tensor weight, float epsilon, str quantization, "
                          "Tensor? residual=None, Tensor? bias=None, Tensor? global_scale=None, " +
                              more + scale_options,
                          "(Tensor, Tensor, Tensor)");
  operators.add_out<quantize_out>(
      "all_reduce_rms_norm_quantize_extended_out",
      "Tensor? input, Tensor(a!) quantized, Tensor(b!)? scales, Tensor weight, float epsilon, "
      "str quantization, Tensor? residual=None, Tensor(c!)? residual_out=None, "
      "Tensor(d!)? output=None, Tensor? bias=None, Tensor? global_scale=None, " +
          more + scale_options);
}

}  // namespace ub::pytorch
