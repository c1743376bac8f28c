#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "adapters/torch/dtype.hpp"
#include "adapters/torch/group.hpp"
#include "adapters/torch/stable.hpp"

namespace ub::pytorch {

using torch::stable::Tensor;
using Shape = std::vector<std::int64_t>;
using ShapeView = std::span<const std::int64_t>;

/// As Python prints a tuple.
std::string to_text(ShapeView shape);

/// An operator's tensor, which must outlive this. Every check throws an error that names it.
class Operand {
 public:
  enum class Strides { contiguous, any };

  /// Checks its layout, device and strides.
  Operand(const Group& group, std::string_view name, const Tensor& tensor,
          Strides strides = Strides::contiguous);

  [[nodiscard]] void* data() const { return tensor_.data_ptr(); }
  [[nodiscard]] Dtype dtype() const { return dtype_; }
  [[nodiscard]] ShapeView shape() const { return shape_; }
  [[nodiscard]] ShapeView strides() const;
  [[nodiscard]] std::size_t count() const { return static_cast<std::size_t>(tensor_.numel()); }
  /// The product of all sizes but the last.
  [[nodiscard]] std::int64_t rows() const;

  /// Gives the one that it has.
  DataType expect_type(std::initializer_list<DataType> types) const;  // NOLINT(*-use-nodiscard)
  void expect_type(Dtype dtype) const;
  void expect_shape(ShapeView shape) const;
  void expect(Dtype dtype, ShapeView shape) const;
  /// At least one.
  void expect_dimensions() const;

  [[noreturn]] void refuse(std::string_view complaint) const;

 private:
  std::string_view name_;
  const Tensor& tensor_;
  Dtype dtype_{};
  ShapeView shape_;
};

}  // namespace ub::pytorch
