#pragma once

#include <cstddef>
#include <cstdint>

#include <userbuffers/export.hpp>
#include <userbuffers/types.hpp>

namespace ub {

/// How the normed values `y` are narrowed. The arithmetic is fp32, and conversions round to nearest
/// even and saturate. `amax` is the largest magnitude in a row or group, or NaN if it has one. The
/// values are fixed.
enum class Quantization {
  none = 0,
  /// `e4m3(y * (1 / global_scale))`. It writes no scales.
  fp8_static = 1,
  /// `e4m3(y / scale)`, with a float `scale = max(amax / 448, 1 / (512 * 448))` for each row.
  fp8_per_token = 2,
  /// `e4m3(y / scale)`, with a float `scale = max(amax / 448, 1e-10)` for each 128 elements.
  fp8_per_group = 3,
  /// `e2m1(y * global_scale / scale)`, with `scale = e4m3(global_scale * amax / 6)` for each 16
  /// elements, and 0 unless that is positive. The even element is the low half of a byte.
  nvfp4 = 4,
  /// `e4m3(y / scale)`, with `scale = max(amax / 448, 2^-126)`, rounded up to a power of two, for
  /// each 32 elements. It is stored as an E8M0 byte: its exponent plus 127, or 255 if not finite.
  mxfp8 = 5,
};

/// Where the scale of a row's group lies. The values are fixed.
enum class ScaleLayout {
  /// At `row * groups + group`.
  row_major = 0,
  /// At `group * scale_stride + row`. For `fp8_per_group`.
  column_major = 1,
  /// For `nvfp4` and `mxfp8`, as block-scaled GEMMs read them.
  ///
  /// Tiles of 128 rows by 4 groups are row-major and padded with zeros. Within one, a scale is at
  /// `row % 32 * 16 + row / 32 * 4 + group`.
  swizzled = 2,
  /// For `fp8_per_group`, as DeepGEMM reads them. Scales are rounded up to powers of two, and are
  /// E8M0 bytes, as in `mxfp8`. Four groups share a 32-bit word, which is padded with zeros. The
  /// words are column-major, so a scale is at
  /// `(group / 4 * scale_stride + row) * 4 + group % 4`.
  packed = 3,
};

/// Makes a rank's partial sums from the rows that its experts have computed, in their own order:
///
///     s      = sum over k of weights[row][k] * expert_rows[row_indices[row][k]]
///     x[row] = round(s + input[row])
///
/// Each product and sum is rounded to fp32, in the order of k. Ranks need not agree on any of this.
struct MoeFinalize {
  int top_k = 0;  ///< Up to 64. 0 where there is no finalize.
  const void* expert_rows = nullptr;
  std::size_t expert_row_count = 0;  ///< Below 2^31.
  /// An index of -1 is skipped. Any other that is not a row's fails the communicator with
  /// `invalid_argument`.
  const std::int32_t* row_indices = nullptr;
  const float* weights = nullptr;  ///< Optional.
};

/// The arguments of `Communicator::all_reduce_rms_norm`. Later releases add members at the end,
/// so name those that you set.
///
/// With round() to `type`, the call computes
///
///     a = round(sum of `input` over the ranks), and then round(a + bias)
///     r = round(a + residual)
///     y = round((r * weight) * (1 / sqrt(mean(r * r) + epsilon))), with the mean over a row
///
/// `y` is computed in fp32. It is within one unit in the last place of the exact value, or four for
/// f32, as long as fp32 holds the products and a row's sum of squares.
///
/// Matrices are `rows` by `hidden`, row-major and dense. Every pointer is to the backend's memory,
/// and is read when the kernel runs. Ranks must agree on everything but the addresses, and their
/// bias, weight, global scale and unsharded residual must hold the same values: any rank's may be
/// used for any row.
///
/// `output` and `residual_out` may each be `input` or `residual`, if they have its size. Nothing
/// else that is written may overlap another buffer.
struct RmsNormArguments {
  std::size_t rows = 0;           ///< Up to 2^31.
  std::size_t hidden = 0;         ///< 1 to 32,768, and a multiple of the quantisation's group.
  DataType type = DataType::f32;  ///< f32, f16 or bf16.

  const void* input = nullptr;
  const void* bias = nullptr;      ///< Optional. One row, which is added once.
  const void* residual = nullptr;  ///< Optional.
  void* residual_out = nullptr;    ///< Optional. Takes `r`.
  /// `residual` and `residual_out` hold only this rank's `owned_rows`, starting with its first.
  bool sharded_residual = false;

  const void* weight = nullptr;  ///< One row.
  bool weight_is_f32 = false;    ///< Otherwise it has `type`.
  bool one_plus_weight = false;  ///< Multiplies by `1 + weight`, as Gemma does.
  float epsilon = 0;             ///< The model's. It must be set, to a positive normal number.

  void* output = nullptr;  ///< Takes `y`. Optional where there is a quantisation.

  Quantization quantization = Quantization::none;
  void* quantized = nullptr;
  const float* global_scale = nullptr;  ///< One value, for `fp8_static` and `nvfp4`.
  void* scales = nullptr;               ///< Written. It has `scales_size_in_bytes`.
  ScaleLayout scale_layout = ScaleLayout::row_major;
  /// For `column_major` and `packed`: at least `rows`, which is what 0 means. The gaps are left
  /// alone.
  std::size_t scale_stride = 0;
  bool power_of_two_scales = false;  ///< Rounds the scales of `fp8_per_group` up.

  // Each of these two adds a kernel, which keeps its sums in `output` or a whole `residual_out`. So
  // one of those must be given, and not be `residual`.
  /// Optional. One row of `type`, for a first norm, as in Gemma: `a` is normed with it as `r` is
  /// with `weight`, before the residual is added. Not with `sharded_residual` or `weight_is_f32`.
  const void* pre_weight = nullptr;
  /// With a finalize, `input` is optional, and holds the rows of a shared expert.
  MoeFinalize finalize{};
};

/// The bytes of `arguments.scales`, padding included. It looks at no pointer, and throws for a
/// shape that is not supported.
[[nodiscard]] USERBUFFERS_API std::size_t scales_size_in_bytes(const RmsNormArguments& arguments);

}  // namespace ub
