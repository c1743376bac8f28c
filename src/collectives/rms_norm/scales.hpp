#pragma once

// Where a quantisation's scales lie.

#include "collectives/rms_norm/position.hpp"
#include "protocol/unaligned.hpp"

namespace ub::detail {

/// In scales, not bytes.
UB_DEVICE std::size_t scale_index(const Epilogue& epilogue, std::size_t row, std::uint32_t group) {
  if (epilogue.scale_layout == ScaleLayout::row_major) return row * epilogue.groups + group;
  if (epilogue.scale_layout == ScaleLayout::column_major)
    return std::size_t{group} * epilogue.scale_stride + row;
  if (epilogue.scale_layout == ScaleLayout::packed) {
    return (std::size_t{group / tile_groups} * epilogue.scale_stride + row) * tile_groups +
           group % tile_groups;
  }
  const std::size_t tile =
      row / tile_rows * divide_up(epilogue.groups, tile_groups) + group / tile_groups;
  return tile * tile_rows * tile_groups + row % 32 * 16 + row % tile_rows / 32 * tile_groups +
         group % tile_groups;
}

/// The groups that start in some columns.
UB_DEVICE Range groups_in(const Epilogue& epilogue, std::uint32_t begin, std::uint32_t end) {
  if (epilogue.groups == 0) return {0, 0};
  return {divide_up(begin, epilogue.group), divide_up(end, epilogue.group)};
}

template <bool IsAligned, class Bits>
UB_DEVICE void store_scale(std::byte* scales, std::size_t index, Bits bits) {
  if constexpr (IsAligned) {
    store_global(reinterpret_cast<Bits*>(scales) + index, bits);
  } else {
    store_any(scales + index * sizeof bits, sizeof bits, bits);
  }
}

/// Stores this rank's own scale, of which `bits` may hold more than it needs.
UB_DEVICE void store_own_scale(const NormCall& call, std::size_t row, std::uint32_t group,
                               std::uint32_t bits) {
  const std::size_t bytes = call.epilogue.has_byte_scales ? 1 : sizeof(float);
  store_any(call.buffers[slot::scales] + scale_index(call.epilogue, row, group) * bytes, bytes,
            bits);
}

/// A GEMM reads whole tiles or words, and would multiply by whatever their padding holds. No peer
/// writes there, and it is no result, so this may come before the headers are checked.
UB_DEVICE_OUT_OF_LINE void clear_tile_padding(const NormCall& call, std::uint32_t first,
                                              std::uint32_t threads) {
  const Epilogue& epilogue = call.epilogue;
  std::byte* scales = call.buffers[slot::scales];
  const std::uint32_t padded_groups = round_up(epilogue.groups, tile_groups);

  if (const std::uint32_t last_rows = epilogue.rows % tile_rows;
      last_rows != 0 && epilogue.scale_layout == ScaleLayout::swizzled) {
    std::byte* last_tiles = scales + std::size_t{epilogue.rows - last_rows} * padded_groups;
    UB_NO_UNROLL
    for (std::uint32_t i = first; i < padded_groups / tile_groups * tile_rows; i += threads) {
      if (i % 4 * 32 + i / 4 % 32 < last_rows) continue;
      store_any(last_tiles + std::size_t{i} * tile_groups, tile_groups, std::uint32_t{0});
    }
  }
  UB_NO_UNROLL
  for (std::uint32_t group = epilogue.groups; group < padded_groups; ++group) {
    UB_NO_UNROLL
    for (std::size_t row = first; row < epilogue.rows; row += threads) {
      scales[scale_index(epilogue, row, group)] = std::byte{0};
    }
  }
}

template <class Block>
UB_DEVICE void clear_scale_padding(const Block& block, const NormCall& call) {
  if (call.epilogue.scale_layout < ScaleLayout::swizzled) return;
  clear_tile_padding(call, block.index() * block.threads() + block.thread(),
                     call.plan.grid * block.threads());
}

}  // namespace ub::detail
