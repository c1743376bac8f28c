#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include <userbuffers/types.hpp>

namespace ub::pytorch {

/// A torch.dtype, as the stable interface numbers it.
struct Dtype {
  std::int32_t code;

  /// `f4_e2m1` gives PyTorch's type of pairs.
  static Dtype of(DataType type);

  /// Nothing for a type that the library has no name for, and for pairs of 4-bit values.
  [[nodiscard]] std::optional<DataType> data_type() const;
  [[nodiscard]] std::size_t size() const;
  /// As Python prints it.
  [[nodiscard]] std::string name() const;

  friend bool operator==(Dtype, Dtype) = default;
};

}  // namespace ub::pytorch
