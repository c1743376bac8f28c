#pragma once

// A worker takes one strip of a row at a time. On the GPU it is a warp, whose lanes have 16 bytes
// each. On the host it is a thread, which is its only lane.

#include <cstring>

#include "collectives/kernel/call.hpp"
#include "collectives/kernel/primitives.hpp"

#ifdef __CUDACC__
#include "collectives/kernel/cuda_copy.cuh"
#endif

namespace ub::detail {

#ifdef __CUDACC__

inline constexpr int worker_lanes = 32;

UB_KERNEL unsigned own_lane() { return threadIdx.x % worker_lanes; }

/// Every lane gets the same bits.
UB_KERNEL float sum_over_lanes(float value) {
  UB_UNROLL
  for (int distance = worker_lanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(~0U, value, distance);
  }
  return value;
}

/// Within each run of `Lanes` neighbours.
template <int Lanes = worker_lanes>
UB_KERNEL std::uint32_t max_over_lanes(std::uint32_t value) {
#if __CUDA_ARCH__ >= 800
  if constexpr (Lanes == worker_lanes) {
    value = __reduce_max_sync(~0U, value);
  } else
#endif
  {
    UB_UNROLL
    for (int distance = Lanes / 2; distance > 0; distance /= 2) {
      value = most(value, __shfl_xor_sync(~0U, value, distance));
    }
  }
  return value;
}

UB_KERNEL void copy_as_worker(std::byte* to, const std::byte* from, std::uint32_t bytes) {
  copy_bytes<worker_lanes>(to, from, static_cast<int>(bytes));
}

#else

inline constexpr int worker_lanes = 1;

inline unsigned own_lane() { return 0; }

template <class Number>
Number sum_over_lanes(Number value) {
  return value;
}

template <int Lanes = worker_lanes>
std::uint32_t max_over_lanes(std::uint32_t value) {
  return value;
}

inline void copy_as_worker(std::byte* to, const std::byte* from, std::uint32_t bytes) {
  std::memcpy(to, from, bytes);
}

#endif

inline constexpr std::uint32_t piece_bytes = strip_bytes / worker_lanes;

/// Where a lane's piece of a strip is in its row, and how much of it exists.
struct Spot {
  std::uint32_t offset;
  std::uint32_t bytes;
};

/// The bytes of some columns, in a row of any side but the scales.
UB_KERNEL Spot span_of(const Epilogue& epilogue, int which, std::uint32_t begin,
                       std::uint32_t end) {
  const std::uint32_t nibbles = 2 * epilogue.pitches[which] / epilogue.hidden;
  return {begin * nibbles / 2, (end - begin) * nibbles / 2};
}

/// A worker's place in a RowPlan. It has the same strips of every row in its slot.
struct Seat {
  template <class Block>
  UB_KERNEL Seat(const Block& block, const Call& call) {
    const RowPlan& plan = call.plan.rows;
    const std::uint32_t worker = block.thread() / worker_lanes;
    const std::uint32_t crew = block.threads() / worker_lanes / plan.rows_per_block;
    const std::uint32_t part = block.index() % plan.blocks_per_row;
    const std::uint32_t part_bytes = plan.strips_per_block * strip_bytes;
    first_slot = block.index() / plan.blocks_per_row * plan.rows_per_block;
    row_in_block = worker / crew;
    block_begin = part * part_bytes;
    begin = block_begin + worker % crew * strip_bytes;
    end = least(block_begin + part_bytes, call.epilogue.pitches[side::input]);
    stride = crew * strip_bytes;
  }

  /// For the strip that starts at byte `strip`, in a row that counts up to `limit`.
  UB_KERNEL static Spot spot(std::uint32_t strip, std::uint32_t limit) {
    const std::uint32_t offset = strip + own_lane() * piece_bytes;
    return {offset, offset < limit ? least(limit - offset, piece_bytes) : 0};
  }

  std::uint32_t first_slot;  ///< Of the block.
  std::uint32_t row_in_block;
  // In bytes of the input's rows.
  std::uint32_t block_begin;
  std::uint32_t begin;
  std::uint32_t end;
  std::uint32_t stride;
};

}  // namespace ub::detail
