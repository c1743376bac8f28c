#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <userbuffers/export.hpp>
#include <userbuffers/manager.hpp>
#include <userbuffers/region.hpp>
#include <userbuffers/types.hpp>

namespace ub {

/// A shape and a type over a region that it owns, contiguous and row-major. No dimensions make a
/// scalar, and a tensor of no elements has null data. A negative or overflowing shape is refused.
/// `userbuffers/dlpack.hpp` exports it. All calls are local.
class USERBUFFERS_API Tensor {
 public:
  /// Uninitialised, and allocated as UserBuffersManager::allocate does it. A full heap throws also
  /// under WhenFull::empty.
  Tensor(UserBuffersManager& manager, std::vector<std::int64_t> shape, DataType type,
         Stream stream = {}, const AllocateOptions& options = {});
  /// Over the start of a region of `manager`. If it throws, the caller still has the region.
  Tensor(const UserBuffersManager& manager, Region&& region, std::vector<std::int64_t> shape,
         DataType type);

  [[nodiscard]] void* data() const noexcept { return region_.data(); }
  [[nodiscard]] std::span<const std::int64_t> shape() const noexcept { return shape_; }
  /// In elements.
  [[nodiscard]] std::span<const std::int64_t> strides() const noexcept { return strides_; }
  [[nodiscard]] DataType type() const noexcept { return type_; }
  /// Of elements.
  [[nodiscard]] std::size_t count() const noexcept { return count_; }
  [[nodiscard]] std::size_t bytes() const { return size_in_bytes(type_, count_); }
  /// The CUDA ordinal, or -1 on the host backend.
  [[nodiscard]] int device() const noexcept { return device_; }
  [[nodiscard]] const Region& region() const noexcept { return region_; }

 private:
  Tensor(std::vector<std::int64_t> shape, DataType type, int device);

  std::vector<std::int64_t> shape_;
  std::vector<std::int64_t> strides_;
  std::size_t count_ = 1;
  DataType type_;
  int device_;
  Region region_;
};

}  // namespace ub
