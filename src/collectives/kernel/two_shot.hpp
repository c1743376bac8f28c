#pragma once

// The two-shot algorithm: each rank reduces one slice straight from every rank's input, and writes
// it straight to every rank's output. A block deals only with its counterparts on the other ranks.
//
// If any rank's buffer is outside the heap, all go in rounds, and that rank copies each round's
// part through its staging area.

#include "collectives/kernel/exchange.hpp"
#include "collectives/kernel/reduction.hpp"
#include "collectives/kernel/unaligned.hpp"

namespace ub::detail {

inline constexpr int inputs = 0;
inline constexpr int outputs = 1;

/// Fills in the block's pointers to every rank's buffers, at the start of `range`, and checks the
/// signatures meanwhile. Gives whether any rank stages.
template <class Block>
UB_KERNEL bool find_buffers(Block& block, const Call& call, Exchange<Block>& exchange,
                            Range range) {
  const Team& team = call.team;
  BlockScratch& scratch = block.scratch();
  bool stages = false;
  unsigned out_of_bounds = 0;
  exchange.check_signatures();
  UB_NO_UNROLL
  for (int side = inputs; side <= outputs; ++side) {
    block.spread(1 + side, team.size, [&](int rank) {
      if (rank == team.rank) {  // It reaches its own buffers wherever they are.
        stages |= call.header[field::input + side] == staged;
        scratch.is_staged[side][rank] = false;
        scratch.buffers[side][rank] =
            (side == inputs ? const_cast<std::byte*>(call.input) : call.output) + range.begin;
        return;
      }
      // The likely segment is looked up while the header is on its way.
      Word base = load_relaxed(&team.segments->entries[0][rank].base);
      Word size = load_relaxed(&team.segments->entries[0][rank].size);
      Word location[1];
      if (!exchange.await_header(rank, field::input + side, location)) return;
      scratch.is_staged[side][rank] = location[0] == staged;
      if (location[0] == staged) {
        stages = true;
        scratch.buffers[side][rank] = team.staging(rank) + block.index() * call.plan.round_bytes;
        return;
      }
      const Word segment = location[0] >> offset_bits;
      const Word offset = location[0] - (segment << offset_bits);
      if (segment != 0 && segment < max_segments) {
        base = load_relaxed(&team.segments->entries[segment][rank].base);
        size = load_relaxed(&team.segments->entries[segment][rank].size);
      }
      if (segment >= max_segments || offset + call.bytes > size) out_of_bounds = 1U << rank;
      scratch.buffers[side][rank] = reinterpret_cast<std::byte*>(base + offset + range.begin);
    });
  }
  // A differing count explains a range that is out of bounds, so that verdict comes first.
  if (exchange.all_ok() && out_of_bounds != 0) {
    exchange.fail(ErrorCode::system, out_of_bounds, Awaited::header);
  }
  return block.any(stages);
}

/// Copies a round's bytes, except this rank's own slice, which no peer touches.
template <class Block>
UB_KERNEL void copy_around(Block& block, std::byte* to, const std::byte* from, std::size_t bytes,
                           Range slice) {
  UB_NO_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Range part = half == 0 ? Range{0, slice.begin} : Range{slice.end, bytes};
    block.copy(to + part.begin, from + part.begin, part.size());
  }
}

/// Beyond what Exchange needs, a Block has the two inner loops `copy(to, from, bytes)` and
/// `reduce(reduction, range)`, which goes from the inputs in its scratch to the outputs.
template <class Format, class Block>
UB_KERNEL void all_reduce_in_two_shots(Block& block, const Call& call,
                                       const Reduction<Format>& reduction) {
  const Team& team = call.team;
  BlockScratch& scratch = block.scratch();
  const Range range = call.range_of_block(block.index());

  Exchange exchange(block, call);
  exchange.prepare_barriers();
  exchange.open(0);
  const bool in_rounds = find_buffers(block, call, exchange, range);
  const std::size_t round_bytes = in_rounds ? call.plan.round_bytes : call.plan.block_bytes;
  const auto staging = [&] { return team.staging(team.rank) + block.index() * round_bytes; };

  // Even an empty range has one round, so that a call always ends with a barrier.
  bool ok = exchange.all_ok();
  for (std::size_t at = range.begin; ok; at += round_bytes) {
    const std::size_t bytes = least(round_bytes, range.end - at);
    const std::size_t slice_bytes = divide_up(bytes, team.size * cut_bytes) * cut_bytes;
    const Range slice = Range{0, bytes}.piece(team.rank, slice_bytes);
    if (in_rounds) {
      if (call.header[field::input] == staged) {
        copy_around(block, staging(), call.input + at, bytes, slice);
      }
      // After this, every staged input is in place, and every staged output has been taken out.
      if (ok = exchange.barrier(); !ok) break;
    }
    block.reduce(reduction, slice);
    // After this, no peer touches this round's part of this rank's buffers.
    if (ok = exchange.barrier(); !ok) break;
    if (call.header[field::output] == staged) {
      copy_around(block, call.output + at, staging(), bytes, slice);
    }
    if (at + bytes == range.end) break;
    block.spread(0, 2 * team.size, [&](int task) {
      if (!scratch.is_staged[task % 2][task / 2]) scratch.buffers[task % 2][task / 2] += bytes;
    });
    block.sync();  // The next round's input replaces this round's output.
  }
  if (!ok) fill_with_nan<Format>(block, call);
}

}  // namespace ub::detail
