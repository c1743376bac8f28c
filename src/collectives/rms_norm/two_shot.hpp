#pragma once

// The fused call in two shots: each rank sums its own rows straight from every rank's input, does
// their epilogue, and writes what is finished straight to every rank's outputs.
//
// A worker has one strip's loads in flight. Loading ahead takes the registers of a second worker,
// which hides the waits better.

#include "collectives/rms_norm/poison.hpp"
#include "collectives/rms_norm/row_passes.hpp"
#include "collectives/rms_norm/row_staging.hpp"
#include "protocol/rounds.hpp"

namespace ub::detail {

/// These Steps count each owner's rows. A pointer in the scratch is to where row 0 would be.
template <class V, class Block>
class RowSteps {
  using Format = typename V::Format;

 public:
  static constexpr int slots = slot::total;
  static constexpr bool has_short_calls = true;
  static constexpr bool always_stages = false;

  UB_DEVICE RowSteps(Block& block, const NormCall& call)
      : block_(block), call_(call), tile_(block, call) {}

  [[nodiscard]] UB_DEVICE std::uint32_t own_packets() const {
    const RowPlan& plan = call_.row_plan;
    return plan.spans_blocks() ? call_.epilogue.owned_rows * plan.strips.value : 0;
  }
  [[nodiscard]] UB_DEVICE Range whole() const { return {0, call_.shards.largest()}; }
  [[nodiscard]] UB_DEVICE std::size_t round_size() const { return call_.row_plan.round_rows; }

  [[nodiscard]] UB_DEVICE std::size_t start(int /*which*/) const { return 0; }
  [[nodiscard]] UB_DEVICE std::byte* staged_start(int which, int peer) const {
    return staged_rows(call_, which, call_.team.rank, peer) -
           std::size_t{call_.epilogue.first_owned} * call_.epilogue.pitches[which];
  }
  [[nodiscard]] UB_DEVICE std::ptrdiff_t stride(int which, bool is_staged) const {
    return is_staged ? -std::ptrdiff_t{call_.row_plan.round_rows} * call_.epilogue.pitches[which]
                     : 0;
  }

  [[nodiscard]] UB_DEVICE Range part(Range round) const {
    return round.below(call_.epilogue.owned_rows);
  }

  UB_DEVICE void while_waiting() const { clear_scale_padding(block_, call_); }
  UB_DEVICE void stage_in(Range round) const { stage(round, true); }

  UB_DEVICE void work(Exchange<Block>& exchange, Range own) const {
    HeldRow<Format, Block> held(block_);
    if (V::is_fast_path && is_aligned()) return norm<V>(exchange, own, held);
    norm<Variant<Format>>(exchange, own, held);
  }

  UB_DEVICE void stage_out(Exchange<Block>& /*exchange*/, Range round) const {
    stage(round, false);
  }

  UB_DEVICE void poison() const {
    UB_NO_UNROLL
    for (int owner = 0; owner < call_.team.size; ++owner) {
      tile_.for_each_strip(
          call_.row_plan, call_.shards.of(owner),
          [&](std::uint32_t row, std::uint32_t strip) { poison_strip(call_, row, strip); });
    }
  }

 private:
  /// Every buffer of every rank allows whole fragments. Rows start alike in all of them.
  [[nodiscard]] UB_DEVICE bool is_aligned() const {
    std::uint32_t misplaced = 0;
    static_assert(!is_cuda || max_node_ranks <= worker_lanes, "a lane looks at each rank");
    const auto ranks = static_cast<std::uint32_t>(call_.team.size);
    if (const std::uint32_t rank = own_lane(); rank < ranks) {
      constexpr std::uint32_t units[]{fragment_bytes, fragment_bytes, fragment_bytes,
                                      Values<Format>::count, sizeof(float)};
      UB_UNROLL
      for (int which = 0; which < slots; ++which) {
        const auto address =
            reinterpret_cast<std::uintptr_t>(block_.scratch().buffers[which][rank]);
        const bool has_bytes = which == slot::scales && call_.epilogue.has_byte_scales;
        misplaced |= has_bytes ? 0 : address % units[which];
      }
    }
    return max_over_lanes(misplaced) == 0 && call_.is_aligned;
  }

  template <class Chosen>
  UB_DEVICE void norm(Exchange<Block>& exchange, Range own, HeldRow<Format, Block>& held) const {
    RowPasses<Chosen, Block>(block_, call_, exchange, tile_, held)
        .run(call_.epilogue.first_owned + static_cast<std::uint32_t>(own.begin),
             static_cast<std::uint32_t>(own.size()));
  }

  UB_DEVICE void stage(Range round, bool is_inward) const {
    stage_rows<Block>(call_, tile_, round, is_inward, own_worker(block_),
                      block_.threads() / worker_lanes);
  }

  Block& block_;
  const NormCall& call_;
  WarpTile tile_;
};

struct NormInTwoShots {
  using Parameters = NormCall;

  static auto with_variant(const KernelKey& key, auto visit) {
    return with_float_format(key.type, [&]<class F>(F /*format*/) {
      return with_most_ranks<F, 2, true>(key.ranks, visit);
    });
  }
};

using NormTwoShotKernel = RoundsKernel<NormInTwoShots, RowSteps, cuda_many_threads>;

}  // namespace ub::detail
