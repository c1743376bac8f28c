#pragma once

#include "collectives/kernel/two_shot.hpp"

namespace ub::detail {

/// Gives the bytes that it copied: all whole units. Peers write to staging only before a barrier's
/// acquire, so ordinary loads see it.
template <int Threads, class Unit, int Depth>
UB_KERNEL int copy_units(std::byte* to, const std::byte* from, int bytes) {
  const int count = bytes / static_cast<int>(sizeof(Unit));
  UB_NO_UNROLL
  for (auto first = static_cast<int>(threadIdx.x); first < count; first += Depth * Threads) {
    const Unit* source = reinterpret_cast<const Unit*>(from) + first;
    Unit* target = reinterpret_cast<Unit*>(to) + first;
    Unit units[Depth];
    UB_UNROLL
    for (int i = 0; i < Depth; ++i) {
      units[i] = i * Threads < count - first ? source[std::ptrdiff_t{i} * Threads] : Unit{};
    }
    UB_UNROLL
    for (int i = 0; i < Depth; ++i) {
      if (i * Threads < count - first) target[std::ptrdiff_t{i} * Threads] = units[i];
    }
  }
  return count * static_cast<int>(sizeof(Unit));
}

/// Out of line, so that its addresses take no registers from the reduction.
template <int Threads>
UB_KERNEL_OUT_OF_LINE void copy_bytes(std::byte* to, const std::byte* from, int bytes) {
  int done = 0;
  if (is_aligned<uint4>(to) && is_aligned<uint4>(from)) {
    done = copy_units<Threads, uint4, 16>(to, from, bytes);
  } else if (is_aligned<std::uint16_t>(to) && is_aligned<std::uint16_t>(from)) {
    done = copy_units<Threads, std::uint16_t, 16>(to, from, bytes);
  }
  copy_units<Threads, std::uint8_t, 4>(to + done, from + done, bytes - done);
}

/// A CUDA thread block. Its inner loops are unrolled for up to `Batch` ranks.
template <int Threads, int Batch>
class CudaBlock {
 public:
  UB_KERNEL CudaBlock(BlockScratch& scratch, int rank) : scratch_(scratch), first_output_(rank) {}

  [[nodiscard]] UB_KERNEL int index() const { return static_cast<int>(blockIdx.x); }
  [[nodiscard]] UB_KERNEL int thread() const { return static_cast<int>(threadIdx.x); }
  [[nodiscard]] UB_KERNEL int threads() const { return Threads; }
  [[nodiscard]] UB_KERNEL BlockScratch& scratch() const { return scratch_; }

  UB_KERNEL void sync() const { __syncthreads(); }
  [[nodiscard]] UB_KERNEL bool any(bool value) const {
    return __syncthreads_or(value ? 1 : 0) != 0;
  }

  /// A crew starts a warp of its own, counted from the end, where a small call has no data.
  template <class Task>
  UB_KERNEL void spread(int crew, int count, Task task) const {
    const int place = threads() - 1 - thread() - 32 * crew;
    if (place >= 0 && place < count) task(place);
  }

  UB_KERNEL void copy(std::byte* to, const std::byte* from, std::size_t bytes) const {
    copy_bytes<Threads>(to, from, static_cast<int>(bytes));
  }

  template <class Format>
  UB_KERNEL void reduce(const Reduction<Format>& reduction, Range range) const {
    const int task = thread() % 32;
    const bool is_odd =
        task < 2 * reduction.ranks && !is_aligned<Vector>(scratch_.buffers[task % 2][task / 2]);
    if (__any_sync(~0U, is_odd) == 0) {
      const std::size_t end = range.begin + range.size() / sizeof(Vector) * sizeof(Vector);
      // Sixteen loads are in flight for each thread, unless one from each rank does it all.
      if (Batch == 16 || range.size() > stride) {
        reduce_vectors<16 / Batch>(reduction, {range.begin, end});
      } else {
        reduce_vectors<1>(reduction, {range.begin, end});
      }
      range.begin = end;
    }
    reduce_elements(reduction, range);
  }

 private:
  using Vector = Cell;  // 16 bytes.
  static constexpr std::size_t stride = Threads * sizeof(Vector);

  template <int Depth, class Format>
  UB_KERNEL void reduce_vectors(const Reduction<Format>& reduction, Range range) const {
    const int ranks = reduction.ranks;
    UB_NO_UNROLL
    for (std::size_t at = range.begin + thread() * sizeof(Vector); at < range.end;
         at += Depth * stride) {
      const auto left = static_cast<unsigned>(least(range.end - at, Depth * stride));
      Vector loaded[Depth][Batch];
      UB_UNROLL
      for (int rank = 0; rank < Batch; ++rank) {
        const std::byte* from = scratch_.buffers[inputs][rank] + at;
        UB_UNROLL
        for (int d = 0; d < Depth; ++d) {
          loaded[d][rank] = rank < ranks && d * stride < left
                                ? load_cell(reinterpret_cast<const Vector*>(from + d * stride))
                                : Vector{};
        }
      }
      Vector results[Depth];
      UB_UNROLL
      for (int d = 0; d < Depth; ++d) {
        typename Reduction<Format>::Totals low{};
        typename Reduction<Format>::Totals high{};
        UB_UNROLL
        for (int rank = 0; rank < Batch; ++rank) {
          if (rank > 0 && rank >= ranks) continue;
          reduction.add(low, loaded[d][rank].low, rank);
          reduction.add(high, loaded[d][rank].high, rank);
        }
        results[d] = {reduction.finish(low), reduction.finish(high)};
      }
      UB_NO_UNROLL
      for (int step = 0, rank = first_output_; step < ranks; ++step) {
        std::byte* to = scratch_.buffers[outputs][rank] + at;
        UB_UNROLL
        for (int d = 0; d < Depth; ++d) {
          if (d * stride < left) store_vector(to + d * stride, results[d]);
        }
        if (++rank == ranks) rank = 0;
      }
    }
  }

  /// For a tail, and where any rank's buffer is not aligned to 16 bytes.
  template <class Format>
  UB_KERNEL void reduce_elements(const Reduction<Format>& reduction, Range range) const {
    using Bits = typename Format::Bits;
    UB_NO_UNROLL
    for (std::size_t at = range.begin + thread() * sizeof(Bits); at < range.end;
         at += threads() * sizeof(Bits)) {
      Bits loaded[Batch];
      UB_UNROLL
      for (int rank = 0; rank < Batch; ++rank) {
        loaded[rank] = rank < reduction.ranks
                           ? load_any<Bits>(scratch_.buffers[inputs][rank] + at, sizeof(Bits))
                           : 0;
      }
      auto total = Format::decode(loaded[0]);
      UB_UNROLL
      for (int rank = 1; rank < Batch; ++rank) {
        if (rank < reduction.ranks) total = reduction.combine(total, Format::decode(loaded[rank]));
      }
      const Bits result = reduction.finish(total);
      UB_NO_UNROLL
      for (int rank = 0; rank < reduction.ranks; ++rank) {
        store_any(scratch_.buffers[outputs][rank] + at, sizeof(Bits), result);
      }
    }
  }

  BlockScratch& scratch_;
  int first_output_;  ///< Differs by rank, to spread the stores over the links.
};

}  // namespace ub::detail
