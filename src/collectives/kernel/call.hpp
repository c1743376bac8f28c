#pragma once

// What a kernel is told.

#include <userbuffers/options.hpp>
#include <userbuffers/rms_norm.hpp>
#include <userbuffers/types.hpp>

#include "collectives/kernel/layout.hpp"

namespace ub::detail {

/// The first five are those of Collective.
enum class Operation {
  all_reduce,
  reduce_scatter,
  all_gather,
  broadcast,
  barrier,
  all_gather_rows,
  all_reduce_rms_norm,
};

struct Range {
  std::size_t begin;
  std::size_t end;

  [[nodiscard]] UB_HOST_DEVICE std::size_t size() const { return end - begin; }
  /// Piece `index`, where each has `piece_size`. The last ones may be short or empty.
  [[nodiscard]] UB_HOST_DEVICE Range piece(std::size_t index, std::size_t piece_size) const {
    const std::size_t first = least(begin + index * piece_size, end);
    return {first, least(first + piece_size, end)};
  }
  /// What lies below `limit`.
  [[nodiscard]] UB_HOST_DEVICE Range below(std::size_t limit) const {
    return {least(begin, limit), least(end, limit)};
  }
};

/// Rows that are dealt out in rank order. The first `extra` ranks have one more than `each`.
struct Shares {
  std::size_t each;
  std::uint32_t extra;

  static Shares among(int ranks, std::size_t rows) {
    return {rows / ranks, static_cast<std::uint32_t>(rows % ranks)};
  }
  [[nodiscard]] UB_HOST_DEVICE Range of(std::uint32_t rank) const {
    const std::size_t begin = rank * each + least(rank, extra);
    return {begin, begin + each + (rank < extra ? 1 : 0)};
  }
  [[nodiscard]] UB_HOST_DEVICE std::size_t largest() const { return of(0).end; }
};

/// Blocks, rounds and slices start at multiples of this.
inline constexpr std::size_t cut_bytes = 128;

/// The fused call cuts rows into strips, which a warp or a CPU thread takes whole.
inline constexpr std::uint32_t strip_bytes = 512;
/// Its packets carry rows in vectors of two cells.
inline constexpr std::uint32_t packet_vector_bytes = 2 * sizeof(Word);
inline constexpr std::uint32_t max_hidden = 32768;
inline constexpr std::uint32_t max_strips = max_hidden * sizeof(float) / strip_bytes;

/// How the fused call is cut up. Either several blocks share a row, or a block has several rows.
struct RowPlan {
  std::uint32_t strips;  ///< Of a row.
  std::uint32_t blocks_per_row;
  std::uint32_t strips_per_block;
  std::uint32_t rows_per_block;
  std::uint32_t slots;  ///< The rows that the grid has at once.
  /// The rows of each owner in a round of staging: a multiple of `slots`.
  std::uint32_t round_rows;
  std::uint32_t sections[side::total];  ///< Where each side starts in the staging area.
};

/// How a call is cut up. It follows only from what all ranks share.
struct Plan {
  Algorithm algorithm;
  int grid;
  std::size_t block_bytes;  ///< Each block has this much of the call's `bytes`, on every rank.
  std::size_t round_bytes;  ///< And takes this much of it in a round of staging.
  RowPlan rows;
};

inline constexpr std::uint32_t fp8_group = 128;
inline constexpr std::uint32_t nvfp4_group = 16;
/// Of swizzled scales.
inline constexpr std::uint32_t tile_rows = 128;
inline constexpr std::uint32_t tile_groups = 4;

/// What the fused call does with the sum.
struct Epilogue {
  std::size_t rows;
  std::uint32_t hidden;
  std::uint32_t pitches[side::total];  ///< The bytes of a row, with scales in row-major order.
  const std::byte* bias;
  const std::byte* residual;
  const std::byte* weight;
  const std::byte* global_scale;
  float epsilon;
  float inverse_hidden;
  float weight_offset;
  Quantization quantization;
  ScaleLayout scale_layout;
  std::uint32_t group;  ///< The elements that share a scale.
  std::uint32_t groups;
  bool weight_is_f32;
  bool is_sharded;
  bool has_power_of_two_scales;
  bool is_aligned;  ///< The pitch of the input, and this rank's buffers, to 16 bytes.
};

struct Call {
  Operation operation;
  DataType type;
  ReduceOp op;
  int root;
  std::byte* buffers[side::total];  ///< This rank's. Null where it has none, or an empty one.
  /// The size of each side that peers may reach, on every rank where they do. 0 for the others.
  std::size_t extents[side::total];
  /// What the blocks divide: the message, or where each rank has a part of it the largest part.
  std::size_t bytes;
  Shares shares;
  std::size_t row_bytes;
  Word nan;  ///< A word of the type's NaN, or 0 if it has none.
  Plan plan;
  Word header[field::total];
  Team team;
  Epilogue epilogue;

  [[nodiscard]] UB_HOST_DEVICE const std::byte* input() const { return buffers[side::input]; }
  [[nodiscard]] UB_HOST_DEVICE std::byte* output() const { return buffers[side::output]; }
  [[nodiscard]] UB_HOST_DEVICE bool stages(int which) const {
    return header[field::signature + which] == staged;
  }
  [[nodiscard]] UB_HOST_DEVICE Range range_of_block(int block) const {
    return Range{0, bytes}.piece(block, plan.block_bytes);
  }
  /// The bytes of the message that a rank gives to a gather or a broadcast, or gets from a scatter.
  [[nodiscard]] UB_HOST_DEVICE Range part_of(int rank) const {
    if (operation == Operation::broadcast) return {0, rank == root ? bytes : 0};
    const Range rows = shares.of(rank);
    return {rows.begin * row_bytes, rows.end * row_bytes};
  }
};

}  // namespace ub::detail
