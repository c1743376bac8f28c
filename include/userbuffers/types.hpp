#pragma once

#include <cstddef>

#include <userbuffers/export.hpp>

struct CUstream_st;  // NOLINT(readability-identifier-naming): what a cudaStream_t points to

namespace ub {

/// The values are fixed. The first six reduce; the others only describe data.
enum class DataType {
  f32 = 0,
  f16 = 1,
  bf16 = 2,
  f64 = 3,
  i32 = 4,
  i64 = 5,
  i8 = 6,
  u8 = 7,
  f8_e4m3 = 8,
  f8_e5m2 = 9,
  f4_e2m1 = 10,  ///< Two to a byte.
  boolean = 11,  ///< One to a byte.
};

/// The bytes that `count` elements take. Throws for an unknown type or a size past 64 bits.
[[nodiscard]] USERBUFFERS_API std::size_t size_in_bytes(DataType type, std::size_t count = 1);

/// The values are fixed. Integer sums wrap around, and their `avg` rounds towards zero.
/// Every op gives NaN where any rank has NaN.
enum class ReduceOp { sum = 0, avg = 1, min = 2, max = 3 };

/// A CUDA stream, not owned. The default is the legacy default stream. The host backend ignores it.
class Stream {
 public:
  constexpr Stream() noexcept = default;
  constexpr Stream(CUstream_st* handle) noexcept : handle_(handle) {}

  [[nodiscard]] constexpr CUstream_st* handle() const noexcept { return handle_; }

  friend constexpr bool operator==(Stream, Stream) noexcept = default;

 private:
  CUstream_st* handle_ = nullptr;
};

}  // namespace ub
