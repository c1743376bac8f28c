#pragma once

// The fused call in two shots: each rank sums its own rows straight from every rank's input, does
// their epilogue, and writes what is finished straight to every rank's outputs.
//
// The staging area has a section for each side, with a round's rows of each owner. Its scales are
// in row-major order.

#include "collectives/kernel/epilogue.hpp"
#include "collectives/kernel/rounds.hpp"
#include "collectives/kernel/spoil.hpp"

namespace ub::detail {

template <class Format>
class DirectRoute {
 public:
  UB_KERNEL DirectRoute(const BlockScratch& scratch, const Call& call)
      : scratch_(scratch), call_(call) {}

  /// Every buffer of every rank allows whole pieces.
  [[nodiscard]] UB_KERNEL bool is_aligned() const {
    std::uint32_t misplaced = 0;
    UB_NO_UNROLL
    for (int rank = static_cast<int>(own_lane()); rank < call_.team.size; rank += worker_lanes) {
      UB_UNROLL
      for (int which = 0; which < side::scales; ++which) {
        const std::uint32_t unit = which == side::quantized ? Values<Format>::count : piece_bytes;
        misplaced |= reinterpret_cast<std::uintptr_t>(scratch_.buffers[which][rank]) % unit;
      }
    }
    return max_over_lanes(misplaced) == 0 && call_.epilogue.is_aligned;
  }

  template <class Unrolled, int Depth>
  UB_KERNEL void gather(const Row& row, const Spot (&spots)[Depth], Piece (&sums)[Depth],
                        Piece (& /*residuals*/)[Depth]) const {
    constexpr int batch = Unrolled::batch;
    const int ranks = call_.team.size;
    const std::size_t offset = row.in_round * call_.epilogue.pitches[side::input];
    Values<Format> totals[Depth];
    UB_UNROLL
    for (Values<Format>& total : totals) total = decode_piece<Format>(negative_zeros<Format>());
    UB_NO_UNROLL
    for (int first = 0; first < ranks && first < Unrolled::most_ranks; first += batch) {
      Piece pieces[Depth][batch];
      UB_UNROLL
      for (int i = 0; i < batch; ++i) {
        const std::byte* from = scratch_.buffers[side::input][first + i] + offset;
        UB_UNROLL
        for (int d = 0; d < Depth; ++d) {
          pieces[d][i] = load_piece<Unrolled::is_aligned>(
              from, {spots[d].offset, first + i < ranks ? spots[d].bytes : 0});
        }
      }
      UB_UNROLL
      for (int d = 0; d < Depth; ++d) {
        UB_UNROLL
        for (int i = 0; i < batch; ++i) {
          if (i == 0 || first + i < ranks) accumulate(totals[d], pieces[d][i]);
        }
      }
    }
    UB_UNROLL
    for (int d = 0; d < Depth; ++d) sums[d] = encode_piece(totals[d]);
  }

  template <bool IsAligned, std::uint32_t Bytes>
  UB_KERNEL void put(int which, const Row& row, Spot spot, const Chunk<Bytes>& chunk) const {
    const std::size_t offset = row.in_round * call_.epilogue.pitches[which];
    for_each_rank([&](int rank) {
      store_chunk<IsAligned>(scratch_.buffers[which][rank] + offset, spot, chunk);
    });
  }

  template <class Bits>
  UB_KERNEL void put_scale(const Row& row, std::uint32_t group, Bits bits) const {
    const std::size_t in_buffer = scale_index(call_.epilogue, row.index, group);
    const std::size_t in_staging = row.in_round * call_.epilogue.groups + group;
    for_each_rank([&](int rank) {
      const std::size_t index = scratch_.is_staged[side::scales][rank] ? in_staging : in_buffer;
      store_any(scratch_.buffers[side::scales][rank] + index * sizeof bits, sizeof bits, bits);
    });
  }

 private:
  /// Each rank starts with itself, to spread the stores over the links.
  template <class Task>
  UB_KERNEL void for_each_rank(Task task) const {
    int rank = call_.team.rank;
    UB_NO_UNROLL
    do {
      task(rank);
      if (++rank == call_.team.size) rank = 0;
    } while (rank != call_.team.rank);
  }

  const BlockScratch& scratch_;
  const Call& call_;
};

/// Copies a round's rows of the other owners between this rank's buffers and its staging area. A
/// block copies what its counterparts read and write, and each of its workers takes another row.
UB_KERNEL_OUT_OF_LINE void stage_rows(const Call& call, Seat seat, Range round, bool is_inward,
                                      std::uint32_t worker, std::uint32_t workers) {
  const Epilogue& epilogue = call.epilogue;
  const RowPlan& plan = call.plan.rows;
  const std::uint32_t peers = call.team.size - 1;
  const std::uint32_t width = epilogue.pitches[side::input] / epilogue.hidden;
  const std::uint32_t first_column = seat.block_begin / width;
  const std::uint32_t end_column = seat.end / width;
  UB_NO_UNROLL
  for (std::uint32_t task = worker;; task += workers) {
    const std::uint32_t turn = task / peers;
    const std::uint32_t in_round =
        seat.first_slot + turn / plan.rows_per_block * plan.slots + turn % plan.rows_per_block;
    if (in_round >= round.size()) return;
    const std::uint32_t owner = (call.team.rank + 1 + task % peers) % call.team.size;
    const std::size_t row = call.shares.of(owner).begin + round.begin + in_round;
    if (row >= call.shares.of(owner).end) continue;
    const auto staged_row = [&](int which) {
      return call.team.staging(call.team.rank) + plan.sections[which] +
             std::size_t{owner * plan.round_rows + in_round} * epilogue.pitches[which];
    };
    UB_NO_UNROLL
    for (int which = 0; which < side::scales; ++which) {
      if (!call.stages(which) || (which == side::input) != is_inward) continue;
      const Spot span = span_of(epilogue, which, first_column, end_column);
      std::byte* own = call.buffers[which] + row * epilogue.pitches[which] + span.offset;
      std::byte* staging = staged_row(which) + span.offset;
      copy_as_worker(is_inward ? staging : own, is_inward ? own : staging, span.bytes);
    }
    if (is_inward || !call.stages(side::scales)) continue;
    const Range groups = groups_in(epilogue, first_column, end_column);
    const std::size_t bytes = epilogue.pitches[side::scales] / epilogue.groups;
    UB_NO_UNROLL
    for (std::size_t group = groups.begin + own_lane(); group < groups.end; group += worker_lanes) {
      store_scale(call, row, static_cast<std::uint32_t>(group),
                  load_any<std::uint32_t>(staged_row(side::scales) + group * bytes, bytes));
    }
  }
}

/// The Steps of rounds.hpp. They count each owner's rows.
template <class Format, class Unrolled, class Block>
class RowSteps {
 public:
  static constexpr int sides = side::total;

  UB_KERNEL RowSteps(Block& block, const Call& call) : block_(block), call_(call) {}

  [[nodiscard]] UB_KERNEL bool reaches(int which, int /*rank*/) const {
    return call_.extents[which] != 0;
  }
  [[nodiscard]] UB_KERNEL std::uint32_t own_cells() const {
    const RowPlan& plan = call_.plan.rows;
    return plan.blocks_per_row > 1 ? static_cast<std::uint32_t>(own_rows().size()) * plan.strips
                                   : 0;
  }
  [[nodiscard]] UB_KERNEL Range whole() const { return {0, call_.shares.largest()}; }
  [[nodiscard]] UB_KERNEL std::size_t round_size() const { return call_.plan.rows.round_rows; }

  [[nodiscard]] UB_KERNEL std::size_t start(int which, bool is_staged) const {
    if (!is_staged) return own_rows().begin * pitch_in_buffer(which);
    return call_.plan.rows.sections[which] +
           call_.team.rank * round_size() * call_.epilogue.pitches[which];
  }
  [[nodiscard]] UB_KERNEL std::size_t stride(int which, bool is_staged) const {
    return is_staged ? 0 : round_size() * pitch_in_buffer(which);
  }

  UB_KERNEL void while_waiting() const { clear_scale_padding(block_, call_); }
  UB_KERNEL void stage_in(Range round) const { stage(round, true); }

  UB_KERNEL void work(Exchange<Block>& exchange, Range round) const {
    DirectRoute<Format> route(block_.scratch(), call_);
    norm_rows<Format, Unrolled>(block_, call_, exchange, route,
                                Unrolled::is_aligned && route.is_aligned(), own_rows().begin,
                                round.below(own_rows().size()));
  }

  UB_KERNEL void stage_out(Range round) const { stage(round, false); }

  UB_KERNEL void spoil() const {
    UB_NO_UNROLL
    for (int owner = 0; owner < call_.team.size; ++owner) {
      spoil_rows(Seat(block_, call_), call_, call_.shares.of(owner));
    }
  }

 private:
  [[nodiscard]] UB_KERNEL Range own_rows() const { return call_.shares.of(call_.team.rank); }

  /// Scales have layouts, and a sharded residual is not reached through the scratch.
  [[nodiscard]] UB_KERNEL std::size_t pitch_in_buffer(int which) const {
    return which == side::scales || call_.extents[which] == 0 ? 0 : call_.epilogue.pitches[which];
  }

  UB_KERNEL void stage(Range round, bool is_inward) const {
    stage_rows(call_, Seat(block_, call_), round, is_inward, block_.thread() / worker_lanes,
               block_.threads() / worker_lanes);
  }

  Block& block_;
  const Call& call_;
};

template <class Format, class Unrolled, class Block>
UB_KERNEL void norm_in_two_shots(Block& block, const Call& call) {
  run_in_rounds(block, call, RowSteps<Format, Unrolled, Block>(block, call));
}

}  // namespace ub::detail
