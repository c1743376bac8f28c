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

/// The shuffle tells the compiler that all lanes have the same number, so that they branch alike.
template <class Block>
UB_KERNEL std::uint32_t own_worker(const Block& block) {
  return __shfl_sync(~0U, block.thread() / worker_lanes, 0);
}

UB_KERNEL bool all_lanes(bool condition) { return __all_sync(~0U, condition ? 1 : 0) != 0; }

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

template <class Block>
std::uint32_t own_worker(const Block& block) {
  return block.thread();
}

inline bool all_lanes(bool condition) { return condition; }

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

/// A lane's piece of a strip.
struct Spot {
  std::size_t at;        ///< Where it is in the input, in bytes.
  std::uint32_t offset;  ///< And in its row.
  std::uint32_t bytes;   ///< How much of it exists.

  /// In the strip that is `count` further on, in a row that counts up to byte `end`.
  [[nodiscard]] UB_KERNEL Spot after(std::uint32_t count, std::uint32_t end) const {
    const std::uint32_t next = offset + count * strip_bytes;
    return {at + std::size_t{count} * strip_bytes, next,
            next < end ? least(end - next, piece_bytes) : 0};
  }
};

/// The bytes of some columns, in a row of any side but the scales.
UB_KERNEL Range span_of(const Epilogue& epilogue, int which, std::size_t begin, std::size_t end) {
  const std::uint32_t nibbles = 2 * epilogue.pitches[which] / epilogue.hidden;
  return {begin * nibbles / 2, end * nibbles / 2};
}

/// For the strip that starts at byte `strip`, in a row that counts up to byte `end`.
UB_KERNEL Spot spot_of(const Epilogue& epilogue, std::uint32_t row, std::uint32_t strip,
                       std::uint32_t end) {
  const std::uint32_t offset = strip + own_lane() * piece_bytes;
  return Spot{std::size_t{row} * epilogue.pitches[side::input] + offset, offset, 0}.after(0, end);
}

}  // namespace ub::detail
