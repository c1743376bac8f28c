// The fused call as operators: with and without a quantisation, each functional and with outputs.

#include <string>
#include <tuple>

#include "adapters/torch/norm_extended_operators.hpp"
#include "adapters/torch/norm_operands.hpp"
#include "adapters/torch/operators.hpp"

namespace ub::pytorch {
namespace {

using Optional = NormOperands::Optional;

std::tuple<Tensor, Tensor> norm(Call& call, const Tensor& input, const Tensor& weight,
                                double epsilon, const Optional& residual, const Optional& bias,
                                bool one_plus_weight, bool sharded_residual) {
  return NormOperands::run(call, input, [&](NormOperands& operands) {
    operands.set_norm(weight, epsilon, residual, bias, one_plus_weight, sharded_residual);
    return std::tuple{operands.new_output(), operands.new_residual_out()};
  });
}

void norm_out(Call& call, const Tensor& input, const Tensor& output, const Tensor& weight,
              double epsilon, const Optional& residual, const Optional& residual_out,
              const Optional& bias, bool one_plus_weight, bool sharded_residual) {
  NormOperands::run(call, input, [&](NormOperands& operands) {
    operands.set_norm(weight, epsilon, residual, bias, one_plus_weight, sharded_residual);
    operands.set_output(output);
    operands.set_residual_out(residual_out);
    return std::tuple();
  });
}

std::tuple<Tensor, Tensor, Tensor> quantize(Call& call, const Tensor& input, const Tensor& weight,
                                            double epsilon, const Text& quantization,
                                            const Optional& residual, const Optional& bias,
                                            const Optional& global_scale, bool one_plus_weight,
                                            bool sharded_residual, const Text& scale_layout,
                                            bool power_of_two_scales) {
  return NormOperands::run(call, input, [&](NormOperands& operands) {
    operands.set_norm(weight, epsilon, residual, bias, one_plus_weight, sharded_residual);
    operands.set_quantization(quantization.value, global_scale, scale_layout.value,
                              power_of_two_scales);
    return std::tuple{operands.new_quantized(), operands.new_scales(), operands.new_residual_out()};
  });
}

void quantize_out(Call& call, const Tensor& input, const Tensor& quantized, const Optional& scales,
                  const Tensor& weight, double epsilon, const Text& quantization,
                  const Optional& residual, const Optional& residual_out, const Optional& output,
                  const Optional& bias, const Optional& global_scale, bool one_plus_weight,
                  bool sharded_residual, const Text& scale_layout, bool power_of_two_scales) {
  NormOperands::run(call, input, [&](NormOperands& operands) {
    operands.set_norm(weight, epsilon, residual, bias, one_plus_weight, sharded_residual);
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

void add_fused_collectives(CollectiveOperators& operators) {
  const std::string options = "*, bool one_plus_weight=False, bool sharded_residual=False,";
  const std::string scale_options =
      options + " str scale_layout='row_major', bool power_of_two_scales=False,";
  operators.add<norm>(
      "all_reduce_rms_norm",
      "Tensor input, Tensor weight, float epsilon, Tensor? residual=None, Tensor? bias=None, " +
          options,
      "(Tensor, Tensor)");
  operators.add_out<norm_out>(
      "all_reduce_rms_norm_out",
      "Tensor input, Tensor(a!) output, Tensor weight, float epsilon, Tensor? residual=None, "
      "Tensor(b!)? residual_out=None, Tensor? bias=None, " +
          options);
  operators.add<quantize>("all_reduce_rms_norm_quantize",
                          "Tensor input, Tensor weight, float epsilon, str quantization, "
                          "Tensor? residual=None, Tensor? bias=None, Tensor? global_scale=None, " +
                              scale_options,
                          "(Tensor, Tensor, Tensor)");
  operators.add_out<quantize_out>(
      "all_reduce_rms_norm_quantize_out",
      "Tensor input, Tensor(a!) quantized, Tensor(b!)? scales, Tensor weight, float epsilon, "
      "str quantization, Tensor? residual=None, Tensor(c!)? residual_out=None, "
      "Tensor(d!)? output=None, Tensor? bias=None, Tensor? global_scale=None, " +
          scale_options);
  add_extended_norms(operators, options, scale_options);
}

}  // namespace ub::pytorch
