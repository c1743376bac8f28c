#pragma once

// The fused two-shot that sends the new residual and no output, so about the bytes of an
// all-reduce:
//
// 1. Each rank adds up its own rows from every rank's input, with the bias and the residual. It
//    leaves them in its own section of its staging area, each with a word of scales.
// 2. After a barrier, every rank pulls all rows, and scales them straight into its own outputs.
//
// No peer touches an output, so the outputs can be anywhere. A block has the same run of rows of
// every owner.

#include "collectives/rms_norm/direct_route.hpp"
#include "collectives/rms_norm/poison.hpp"
#include "collectives/rms_norm/pulled_rows.hpp"
#include "protocol/rounds.hpp"
#include "protocol/staging.hpp"

namespace ub::detail {

/// These Steps count a block's rows of each owner. A pointer in the scratch is to where row 0 would
/// be.
template <class V, class Block>
class ResidualSteps {
  using Format = typename V::Format;

 public:
  static constexpr int slots = 1;
  static constexpr bool has_short_calls = false;
  static constexpr bool always_stages = true;

  UB_DEVICE ResidualSteps(Block& block, const NormCall& call)
      : block_(block), call_(call), rows_{call, block.index()} {}

  [[nodiscard]] UB_DEVICE std::uint32_t own_packets() const { return 0; }
  [[nodiscard]] UB_DEVICE Range whole() const { return {0, rows_.of(0).size()}; }
  [[nodiscard]] UB_DEVICE std::size_t round_size() const { return call_.pull_plan.round_rows; }
  [[nodiscard]] UB_DEVICE Range part(Range round) const { return rows_.of(rank(), round); }

  [[nodiscard]] UB_DEVICE std::size_t start(int /*which*/) const { return 0; }
  [[nodiscard]] UB_DEVICE std::byte* staged_start(int /*which*/, int peer) const {
    return rows_.place(rank(), peer) - rows_.of(rank()).begin * pitch();
  }
  [[nodiscard]] UB_DEVICE std::ptrdiff_t stride(int /*which*/, bool is_staged) const {
    return is_staged ? -static_cast<std::ptrdiff_t>(round_size() * pitch()) : 0;
  }

  UB_DEVICE void while_waiting() const { clear_scale_padding(block_, call_); }

  UB_DEVICE void stage_in(Range round) const {
    copy_for_each_peer(block_, call_.team, [&](int owner) {
      const Range rows = rows_.of(owner, round);
      return Copy{rows_.place(owner, rank()), call_.input() + rows.begin * pitch(),
                  rows.size() * pitch()};
    });
  }

  UB_DEVICE void work(Exchange<Block>& /*exchange*/, Range own) const {
    if (V::is_fast_path && inputs_are_aligned()) return add_up<V>(own);
    add_up<Variant<Format>>(own);
  }

  UB_DEVICE void stage_out(Exchange<Block>& /*exchange*/, Range round) const {
    pull_rows<V>(block_, rows_, round);
  }

  UB_DEVICE void poison() const {
    UB_NO_UNROLL
    for (int owner = 0; owner < call_.team.size; ++owner)
      poison_rows(block_, call_, rows_.of(owner));
  }

 private:
  [[nodiscard]] UB_DEVICE int rank() const { return call_.team.rank; }
  [[nodiscard]] UB_DEVICE std::uint32_t workers() const { return block_.threads() / worker_lanes; }
  [[nodiscard]] UB_DEVICE std::size_t pitch() const { return call_.epilogue.pitches[slot::input]; }

  [[nodiscard]] UB_DEVICE bool inputs_are_aligned() const {
    const auto source = static_cast<int>(own_lane());
    return all_lanes(source >= call_.team.size ||
                     is_aligned<Vector>(block_.scratch().buffers[slot::input][source]));
  }

  /// It takes as many rows at once as shared memory has room for their strips' statistics.
  template <class Chosen>
  UB_DEVICE void add_up(Range rows) const {
    const Norm<Format, Chosen::is_fast_path> norm(call_);
    const float global_scale = norm.load_global_scale();
    const std::uint32_t strips = call_.row_plan.strips.value;
    Word* statistics = block_.template shared<SharedStatistics>().of[0];
    const auto count = static_cast<std::uint32_t>(rows.size());
    UB_NO_UNROLL
    for (std::uint32_t done = 0; done < count; done += call_.pull_plan.rows_at_once) {
      const std::uint32_t now = least(count - done, call_.pull_plan.rows_at_once);
      if (done != 0) block_.sync();
      add_up_strips<Chosen>(static_cast<std::uint32_t>(rows.begin), done, now * strips, statistics);
      block_.sync();
      UB_NO_UNROLL
      for (std::uint32_t i = own_worker(block_); i < now; i += workers()) {
        const RowScales scales = norm.scales(
            global_scale, [&](std::uint32_t strip) { return statistics[i * strips + strip]; });
        if (own_lane() == 0) store_global(rows_.scales(rank()) + done + i, bits_as<Word>(scales));
      }
    }
  }

  /// `count` strips, from row `done` of a round on. The workers take them in turn.
  template <class Chosen>
  UB_DEVICE void add_up_strips(std::uint32_t rounds_first_row, std::uint32_t done,
                               std::uint32_t count, Word* statistics) const {
    // One strip of two ranks is too few loads in flight.
    constexpr std::uint32_t depth = Chosen::most_ranks == 2 ? 2 : 1;
    const SmallDivisor& strips = call_.row_plan.strips;
    const auto row_bytes = static_cast<std::uint32_t>(pitch());
    const DirectRoute<Chosen> route(block_.scratch(), call_);
    const Norm<Format, Chosen::is_fast_path> norm(call_);
    std::byte* results = rows_.place(rank(), rank()) - rounds_first_row * pitch();
    UB_NO_UNROLL
    for (std::uint32_t first = own_worker(block_); first < count; first += depth * workers()) {
      Position positions[depth];
      typename DirectRoute<Chosen>::Fetched fetched[depth];
      UB_UNROLL
      for (std::uint32_t d = 0; d < depth; ++d) {
        const std::uint32_t task = first + d * workers();
        positions[d] =
            position_of(call_.epilogue, rounds_first_row + done + strips.quotient(task),
                        strips.remainder(task) * strip_bytes, task < count ? row_bytes : 0);
        fetched[d] = route.fetch(positions[d]);
      }
      UB_UNROLL
      for (std::uint32_t d = 0; d < depth; ++d) {
        const std::uint32_t task = first + d * workers();
        if (task >= count) break;
        const Position& position = positions[d];
        const Fragment residual = route.new_residual(position, fetched[d]);
        store_raw<Chosen::is_fast_path>(results, position.at, position.bytes, residual);
        const Values<Format> values = decode_fragment<Format>(residual);
        const RowStatistics of_strip = norm.statistics_of_strip(
            values, [&] { return norm.products(position, values, norm.load_weights(position)); });
        if (own_lane() == 0) statistics[task] = bits_as<Word>(of_strip);
      }
    }
  }

  Block& block_;
  const NormCall& call_;
  BlockRows rows_;
};

using NormResidualKernel = RoundsKernel<NormByAlignment, ResidualSteps, cuda_many_threads>;

}  // namespace ub::detail
