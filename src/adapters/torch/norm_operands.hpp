#pragma once

#include <optional>
#include <string_view>

#include <userbuffers/rms_norm.hpp>

#include "adapters/torch/call.hpp"

namespace ub::pytorch {

/// What a rank's partial sums are made from: an input, the rows of its experts, or both.
struct NormSource {
  const std::optional<Tensor>& input;
  const std::optional<Tensor>& expert_rows;
  const std::optional<Tensor>& row_indices;
  const std::optional<Tensor>& router_weights;
};

/// Collects the fused call's tensors, and checks each against the input. Call `set_norm`, then
/// `set_quantization` if there is one, then for each result either `set_` or `new_`.
class NormOperands {
 public:
  using Optional = std::optional<Tensor>;

  /// Has `fill(operands)` make those calls, launches the fused call, and gives what `fill` gave.
  /// `source` is the input, or a NormSource.
  template <class Source, class Fill>
  static auto run(Call& call, const Source& source, Fill fill) {
    NormOperands operands(call, source);
    try {
      auto results = fill(operands);
      operands.launch();
      return results;
    } catch (const Error& error) {
      // A shape or an option that the kernel lacks is the first cause. Asking takes time.
      if (error.code() == ErrorCode::invalid_argument) operands.check_supported();
      throw;
    }
  }

  void set_norm(const Tensor& weight, double epsilon, const Optional& residual,
                const Optional& bias, bool one_plus_weight, bool sharded_residual);
  void set_pre_weight(const Optional& pre_weight);
  void set_quantization(std::string_view quantization, const Optional& global_scale,
                        std::string_view scale_layout, bool power_of_two_scales);

  void set_output(const Optional& output);
  void set_residual_out(const Optional& residual_out);
  void set_quantized(const Tensor& quantized);
  void set_scales(const Optional& scales);

  [[nodiscard]] Tensor new_output();
  [[nodiscard]] Tensor new_residual_out();
  [[nodiscard]] Tensor new_quantized();
  /// Empty for a quantisation that writes none.
  [[nodiscard]] Tensor new_scales();
  /// For a call that returns no normed rows. A finalize cannot keep its sums in a sharded residual.
  void make_room_for_sums();

 private:
  /// `leading` gives the dtype and the hidden size.
  NormOperands(Call& call, Operand leading);
  NormOperands(Call& call, const Tensor& input);
  NormOperands(Call& call, const NormSource& source);

  void set_finalize(const Tensor& row_indices, const NormSource& source);
  void launch() const;
  /// The data of a tensor that must have the input's type and this shape, or null for none.
  [[nodiscard]] const void* read(std::string_view name, const Optional& tensor,
                                 ShapeView shape) const;
  [[nodiscard]] void* write(std::string_view name, const Optional& tensor, ShapeView shape) const;
  [[nodiscard]] Tensor new_result(void*& pointer, Dtype dtype, ShapeView shape,
                                  Shape strides = {}) const;
  void check_supported() const;

  [[nodiscard]] bool is_fp4() const { return arguments_.quantization == Quantization::nvfp4; }
  [[nodiscard]] bool has_scale_columns() const;
  /// Of the partial sums, and so of the normed rows.
  [[nodiscard]] ShapeView shape() const {
    return finalized_shape_.empty() ? input_.shape() : ShapeView(finalized_shape_);
  }
  [[nodiscard]] Shape residual_shape() const;
  [[nodiscard]] Shape quantized_shape() const;
  [[nodiscard]] Shape scales_shape() const;
  [[nodiscard]] Dtype scales_dtype() const;

  Call& call_;
  Operand input_;  ///< With a finalize, the experts' rows.
  Shape finalized_shape_;
  Optional sums_;
  RmsNormArguments arguments_;
  bool has_residual_ = false;
};

}  // namespace ub::pytorch
