#pragma once

// The parameters of the fused call's kernels.

#include <userbuffers/rms_norm.hpp>

#include "protocol/block/workers.hpp"
#include "protocol/kernel.hpp"
#include "protocol/numeric/formats.hpp"

namespace ub::detail {

namespace slot {
inline constexpr int residual_out = plain, quantized = plain + 1, scales = plain + 2;
}

inline constexpr std::uint32_t max_hidden = 32768;
inline constexpr std::uint32_t max_rows = 1U << 31;
inline constexpr std::uint32_t no_row = max_rows;
/// Rows are cut into strips, which a warp or a CPU thread takes whole.
inline constexpr std::uint32_t max_strips = max_hidden * sizeof(float) / strip_bytes;
inline constexpr std::uint32_t strip_packets = strip_bytes / sizeof(Word);
// A row has two buffers of fp32, one of FP8, and scales.
static_assert(max_hidden * (2 * sizeof(float) + 1) + 4096 <= largest_unit_bytes);

/// A GPU has no instruction that divides integers. This is exact while a dividend times the value
/// is below 2^31.
struct SmallDivisor {
  std::uint32_t value;
  std::uint32_t inverse;

  static SmallDivisor of(std::size_t value) {
    return {
        static_cast<std::uint32_t>(value),
        static_cast<std::uint32_t>(divide_up(std::size_t{1} << 31, most<std::size_t>(value, 1)))};
  }
  [[nodiscard]] UB_HOST_DEVICE std::uint32_t quotient(std::uint32_t dividend) const {
    return static_cast<std::uint32_t>(Word{dividend} * inverse >> 31);
  }
  [[nodiscard]] UB_HOST_DEVICE std::uint32_t remainder(std::uint32_t dividend) const {
    return dividend - quotient(dividend) * value;
  }
};

/// How the fused call is cut up.
struct RowPlan {
  SmallDivisor strips;  ///< Of a row.
  SmallDivisor
      active_workers;  ///< The workers of a block that have strips, or for a WarpTile one row's.

  // By packets.
  SmallDivisor longer_shard;
  SmallDivisor shorter_shard;

  // In two exchanges of packets. The runs may differ by rank.
  std::uint32_t section_packets;
  std::uint32_t own_run;
  std::uint32_t other_run;

  // For a WarpTile. Either several blocks share a row, or a block has several rows.
  SmallDivisor blocks_per_row;
  std::uint32_t strips_per_block;
  std::uint32_t strips_per_worker;
  std::uint32_t rows_per_block;
  std::uint32_t rows_at_once;  ///< The rows that the grid has at once.

  // In the two-shot in which owners finish their rows.
  std::uint32_t round_rows;                   ///< Of each owner. A multiple of `rows_at_once`.
  std::uint32_t staged_offsets[slot::total];  ///< Where each slot starts in its section.

  [[nodiscard]] UB_HOST_DEVICE bool spans_blocks() const { return blocks_per_row.value > 1; }
};

/// How the two-shot that sends the new residual is cut up. Its rows are a block's, of each owner.
struct PullPlan {
  static constexpr std::uint32_t run_strips = 4;  ///< What a worker pulls at once.

  SmallDivisor runs;  ///< Of a row.
  SmallDivisor ranks;
  std::uint32_t block_rows;
  std::uint32_t round_rows;
  std::uint32_t rows_at_once;  ///< That an owner adds up.
  // A block's place in a section of a staging area has a round's rows, and then their scales.
  std::uint32_t scales_offset;
  std::uint32_t block_bytes;
};

inline constexpr std::uint32_t fp8_group = 128;
inline constexpr std::uint32_t nvfp4_group = 16;
inline constexpr std::uint32_t mxfp8_group = 32;
/// Of swizzled scales. A word of packed scales has as many groups.
inline constexpr std::uint32_t tile_rows = 128;
inline constexpr std::uint32_t tile_groups = 4;

/// What the fused call does with the sum.
struct Epilogue {
  std::uint32_t rows;
  std::uint32_t first_owned;
  std::uint32_t owned_rows;
  std::uint32_t first_held;  ///< The rows of this rank's residual buffers: its own, or all.
  std::uint32_t held_rows;
  std::uint32_t hidden;
  std::uint32_t pitches[slot::total];  ///< The bytes of a row, with scales in row-major order.
  std::size_t residual_skip;           ///< The bytes of the rows before `first_held`.
  const std::byte* bias;
  const std::byte* residual;
  const std::byte* weight;
  const float* global_scale;
  float epsilon;
  float inverse_hidden;
  float weight_offset;
  Quantization quantization;
  ScaleLayout scale_layout;
  std::uint32_t scale_stride;
  std::uint32_t group;  ///< The elements that share a scale.
  std::uint32_t groups;
  bool weight_is_f32;
  bool is_sharded;
  bool has_power_of_two_scales;
  bool has_byte_scales;  ///< Otherwise they are floats.

  [[nodiscard]] UB_HOST_DEVICE bool holds_residual(std::uint32_t row) const {
    return row - first_held < held_rows;
  }
};

struct NormCall : Call {
  Shards shards;  ///< Of the rows.
  RowPlan row_plan;
  Epilogue epilogue;
  PullPlan pull_plan;

  /// By packets. A row of the longer shards gives the first quotient, and any other the second.
  [[nodiscard]] UB_HOST_DEVICE int owner_of(std::uint32_t row) const {
    const std::uint32_t early = row_plan.longer_shard.quotient(row);
    return static_cast<int>(
        early < shards.extra ? early : row_plan.shorter_shard.quotient(row - shards.extra));
  }
};

/// For kernels that reach no peer: one variant for aligned buffers on a GPU, and one for any.
auto with_local_variant(const KernelKey& key, auto visit) {
  return with_float_format(key.type, [&]<class F>(F /*format*/) {
    return key.is_aligned ? with_most_ranks<F, max_node_ranks, true>(1, visit)
                          : visit(Variant<F>{});
  });
}

/// For kernels whose fast path needs only this rank's buffers to be aligned.
struct NormByAlignment {
  using Parameters = NormCall;

  static auto with_variant(const KernelKey& key, auto visit) {
    return with_float_format(key.type, [&]<class F>(F /*format*/) {
      return key.is_aligned ? with_most_ranks<F, 2, true>(key.ranks, visit) : visit(Variant<F>{});
    });
  }
};

}  // namespace ub::detail
