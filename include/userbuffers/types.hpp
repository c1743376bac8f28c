#pragma once

#include <cstddef>
#include <cstdint>

#include <userbuffers/export.hpp>

struct CUstream_st;  // NOLINT(readability-identifier-naming): what a cudaStream_t points to

namespace ub {

/// The values are fixed. All but `f4_e2m1` can be reduced.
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
  u32 = 12,
  u64 = 13,
};

/// The bytes that `count` elements take. Throws for an unknown type or a size past 64 bits.
[[nodiscard]] USERBUFFERS_API std::size_t size_in_bytes(DataType type, std::size_t count = 1);

/// The values are fixed. Integer sums and products wrap around, and their `avg` rounds towards
/// zero. FP8 results saturate. Every op gives NaN where any rank has NaN. Of booleans, `sum` and
/// `max` are an OR, `prod` and `min` an AND, and there is no `avg`.
enum class ReduceOp {
  sum = 0,
  avg = 1,
  min = 2,
  max = 3,
  prod = 4,
  /// Multiplies each input by `CallOptions::scale`, and sums. For floating-point types.
  premul_sum = 5,
};

/// Ranks must agree on all of these.
struct CallOptions {
  ReduceOp op = ReduceOp::sum;  ///< Only the plain reductions take another.
  std::uint64_t tag = 0;        ///< The caller's own, such as a layer or step number.
  /// For a framework's hash of the shape and type of a tensor, where those say more than the count.
  std::uint32_t shape_digest = 0;
  /// For `premul_sum` alone. It is rounded to fp32, unless the type is `f64`.
  double scale = 1;
};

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
