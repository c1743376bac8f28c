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
  /// Checks its layout and device, and that its storage holds all of its elements.
  Operand(const Group& group, std::string_view name, const Tensor& tensor);

  [[nodiscard]] const Tensor& tensor() const { return tensor_; }
  [[nodiscard]] bool is_contiguous() const { return tensor_.is_contiguous(); }
  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] Dtype dtype() const { return dtype_; }
  [[nodiscard]] ShapeView shape() const { return shape_; }
  [[nodiscard]] ShapeView strides() const;
  [[nodiscard]] std::size_t count() const { return count_; }
  /// The product of all sizes but the last.
  [[nodiscard]] std::int64_t rows() const;
  /// All sizes but the first, and their product.
  [[nodiscard]] ShapeView row_shape() const;
  [[nodiscard]] std::size_t row_count() const;
  /// Its shape with another first size.
  [[nodiscard]] Shape with_first_size(std::int64_t size) const;

  /// Gives the one that it has.
  DataType expect_type(std::initializer_list<DataType> types) const;  // NOLINT(*-use-nodiscard)
  void expect_type(Dtype dtype) const;
  void expect_shape(ShapeView shape) const;
  void expect(Dtype dtype, ShapeView shape) const;
  /// At least one.
  void expect_dimensions() const;
  void expect_contiguous() const;
  /// The data of an output, which must be contiguous and have this dtype and shape.
  [[nodiscard]] void* writable(Dtype dtype, ShapeView shape) const;

  [[noreturn]] void refuse(std::string_view complaint) const;

 private:
  void expect_storage() const;

  std::string name_;
  const Tensor& tensor_;
  Dtype dtype_{};
  ShapeView shape_;
  std::size_t count_ = 1;
  void* data_ = nullptr;
};

/// The tensors of a list, each named by its place in it.
std::vector<Operand> operands_of(const Group& group, std::string_view name,
                                 const std::vector<Tensor>& tensors);

/// What the library is told of a tensor's elements.
struct Elements {
  std::size_t count;
  DataType type;
};

/// `count` elements that are reduced.
Elements reduced(const Operand& input, std::size_t count);
/// `count` elements that are only moved. Those of a type that the library lacks go as bytes.
Elements moved(const Operand& input, std::size_t count);

}  // namespace ub::pytorch
