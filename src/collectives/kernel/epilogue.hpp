#pragma once

// Bias, residual, RMSNorm and quantisation, for every algorithm.
//
// A first pass over a row gives the new residual, and keeps its products with the weights. Their
// largest magnitude then gives the row's, so one meeting of the row's workers is enough. The second
// pass scales them. Squares are added up within each strip and then over the strips, always in the
// same order, so that no bit depends on which worker or block had a strip.
//
// An algorithm is a Route, which has:
// - `gather<Unrolling>(row, spots, sums, residuals)`: the rounded sums over the ranks, and the
//   residual where it is another rank's
// - `put<IsAligned>(side, row, spot, chunk)` and `put_scale(row, group, bits)`

#include <cmath>

#include "collectives/kernel/exchange.hpp"
#include "collectives/kernel/quantize.hpp"
#include "collectives/kernel/scales.hpp"

namespace ub::detail {

/// A worker loads `Depth` strips of `Batch` ranks at once, in a world of at most `MostRanks`.
template <int Depth, int Batch, int MostRanks, bool IsAligned = true>
struct Unrolling {
  static constexpr int depth = Depth;
  static constexpr int batch = Batch;
  static constexpr int most_ranks = MostRanks;
  static constexpr bool is_aligned = IsAligned;
};

/// For any buffers, and for the host.
using NoUnrolling = Unrolling<1, 1, max_ranks, false>;

/// The workers of a block, at the least. Each keeps its share of a row between the passes.
inline constexpr int least_workers = worker_lanes == 1 ? 1 : 8;

template <class Format>
using HeldRow = Values<Format>[max_hidden / (least_workers * worker_lanes * Values<Format>::count)];

struct Row {
  std::size_t index;     ///< In the matrix.
  std::size_t in_round;  ///< Counted from where the block's scratch points.
};

/// Where a row is in this rank's residual buffers, if they have it.
class ResidualRow {
 public:
  UB_KERNEL ResidualRow(const Call& call, std::size_t row) {
    const Range own = call.shares.of(call.team.rank);
    const bool is_sharded = call.epilogue.is_sharded;
    is_here_ = !is_sharded || (row >= own.begin && row < own.end);
    offset_ = (is_sharded ? row - own.begin : row) * call.epilogue.pitches[side::input];
  }

  [[nodiscard]] UB_KERNEL bool is_here() const { return is_here_; }
  [[nodiscard]] UB_KERNEL std::size_t offset() const { return offset_; }

  template <class Format, bool IsAligned>
  [[nodiscard]] UB_KERNEL Piece load(const Epilogue& epilogue, Spot spot) const {
    if (!is_here_ || epilogue.residual == nullptr || spot.bytes == 0)
      return negative_zeros<Format>();
    return load_piece<IsAligned>(epilogue.residual + offset_, spot);
  }

 private:
  bool is_here_;
  std::size_t offset_;
};

/// One thread's part in the epilogue of some rows.
template <class Format, class Unrolled, class Block, class Route>
class RowNorm {
 public:
  UB_KERNEL RowNorm(Block& block, const Call& call, Exchange<Block>& exchange, Route& route,
                    HeldRow<Format>& held)
      : block_(block),
        call_(call),
        exchange_(exchange),
        route_(route),
        held_(held),
        seat_(block, call) {}

  /// Does the rows `first_row + numbers` that are in the block's slots, unless the call fails.
  UB_KERNEL void run(std::size_t first_row, Range numbers) {
    const std::byte* global_scale = call_.epilogue.global_scale;
    const std::uint32_t scale =
        global_scale != nullptr ? load_any<std::uint32_t>(global_scale, 4) : 0;
    UB_NO_UNROLL
    for (std::size_t slot = seat_.first_slot, turn = 0; slot < numbers.size();
         slot += plan().slots, ++turn) {
      const std::size_t in_round = slot + seat_.row_in_block;
      const Row row{first_row + numbers.begin + in_round, in_round};
      const std::uint32_t limit = in_round < numbers.size() ? seat_.end : 0;
      // A quick worker starts on the next row while others still read these.
      Word* partials = block_.scratch().partials[turn % 2] + seat_.row_in_block * plan().strips;
      Cell* cells = exchange_.inbox(call_.team.rank) + in_round * plan().strips;

      weigh(row, limit, partials, cells);
      if (plan().blocks_per_row > 1) collect(cells, partials);
      if (!exchange_.all_ok()) return;
      if (seat_.begin < limit) finish(row, partials, bits_as<float>(scale));
    }
  }

 private:
  using Bits = typename Format::Bits;
  static constexpr bool is_aligned = Unrolled::is_aligned;
  static constexpr int depth = Unrolled::depth;
  static constexpr int count = Values<Format>::count;

  [[nodiscard]] UB_KERNEL const RowPlan& plan() const { return call_.plan.rows; }
  [[nodiscard]] UB_KERNEL const Epilogue& epilogue() const { return call_.epilogue; }
  [[nodiscard]] UB_KERNEL bool has_wide_weights() const {
    return sizeof(Bits) == 2 && epilogue().weight_is_f32;
  }

  /// The first pass. Even a worker with nothing to do gathers once, since that can be a barrier.
  UB_KERNEL void weigh(const Row& row, std::uint32_t limit, Word* partials, Cell* cells) {
    const ResidualRow residual(call_, row.index);
    Values<Format>* held = held_;
    std::uint32_t strip = seat_.begin;
    UB_NO_UNROLL
    do {
      Spot spots[depth];
      Piece weights[depth];
      Piece residuals[depth];
      Piece sums[depth];
      UB_UNROLL
      for (int d = 0; d < depth; ++d) {
        spots[d] = Seat::spot(strip + d * seat_.stride, limit);
        residuals[d] = residual.load<Format, is_aligned>(epilogue(), spots[d]);
        weights[d] = load_weights(spots[d], 0);
      }
      route_.template gather<Unrolled>(row, spots, sums, residuals);

      Word found[depth];
      UB_UNROLL
      for (int d = 0; d < depth; ++d) {
        const Piece added = add_and_put(row, residual, spots[d], sums[d], residuals[d]);
        Values<Format> products = factors(spots[d], weights[d]);
        found[d] = measure(decode_piece<Format>(added), products);
        if (spots[d].bytes != 0) held[d] = products;
      }
      UB_UNROLL
      for (int d = 0; d < depth; ++d, strip += seat_.stride) {
        if (own_lane() != 0 || strip >= limit) continue;
        partials[strip / strip_bytes] = found[d];
        if (plan().blocks_per_row == 1) continue;
        store_cell(cells + strip / strip_bytes, pack(found[d], exchange_.stamp()));
      }
      held += depth;
    } while (strip < limit);
  }

  /// fp32 weights for 16-bit data come in two halves.
  [[nodiscard]] UB_KERNEL Piece load_weights(Spot spot, std::uint32_t half) const {
    if (has_wide_weights()) {
      const std::uint32_t skipped = least(2 * spot.bytes, half * piece_bytes);
      spot = {2 * spot.offset + skipped, least(2 * spot.bytes - skipped, piece_bytes)};
    }
    return load_constant_piece<is_aligned>(epilogue().weight, spot);
  }

  [[nodiscard]] UB_KERNEL Values<Format> factors(Spot spot, const Piece& weights) const {
    Values<Format> values;
    if (has_wide_weights()) {
      const Piece rest = load_weights(spot, 1);
      UB_UNROLL
      for (int i = 0; i < count / 2; ++i) {
        values.at[i] = bits_as<float>(weights.units[i]);
        values.at[count / 2 + i] = bits_as<float>(rest.units[i]);
      }
    } else {
      values = decode_piece<Format>(weights);
    }
    UB_UNROLL
    for (float& value : values.at) value += epilogue().weight_offset;
    return values;
  }

  /// Gives the new residual.
  UB_KERNEL Piece add_and_put(const Row& row, const ResidualRow& residual, Spot spot, Piece sum,
                              const Piece& old) {
    if (epilogue().bias != nullptr) {
      sum = add_pieces<Format>(sum, load_constant_piece<is_aligned>(epilogue().bias, spot));
    }
    sum = add_pieces<Format>(sum, old);
    std::byte* own = call_.buffers[side::residual_out];
    if (own == nullptr || spot.bytes == 0) return sum;
    if (!epilogue().is_sharded) {
      route_.template put<is_aligned>(side::residual_out, row, spot, sum);
    } else if (residual.is_here()) {
      store_chunk<is_aligned>(own + residual.offset(), spot, sum);
    }
    return sum;
  }

  /// Multiplies `products` by `values`. Gives the strip's sum of squares, and in the upper half its
  /// largest product.
  UB_KERNEL Word measure(const Values<Format>& values, Values<Format>& products) const {
    constexpr int chains = count > 8 ? 8 : 2;
    float squares[chains]{};
    UB_UNROLL
    for (int first = 0; first < count; first += chains) {
      UB_UNROLL
      for (int i = 0; i < chains; ++i) {
        squares[i] = multiply_add(values.at[first + i], values.at[first + i], squares[i]);
        products.at[first + i] *= values.at[first + i];
      }
    }
    UB_UNROLL
    for (int half = chains / 2; half > 0; half /= 2) {
      UB_UNROLL
      for (int i = 0; i < half; ++i) squares[i] += squares[half + i];
    }
    std::uint32_t amax = 0;
    if (epilogue().quantization == Quantization::fp8_per_token) {
      UB_UNROLL
      for (const float product : products.at) amax = most(amax, magnitude_of(product));
      amax = max_over_lanes(amax);
    }
    return Word{amax} << 32 | bits_as<std::uint32_t>(sum_over_lanes(squares[0]));
  }

  /// Takes in what the row's other blocks have found. They are resident, as a call's blocks are.
  UB_KERNEL void collect(const Cell* cells, Word* partials) {
    UB_NO_UNROLL
    for (std::uint32_t strip = block_.thread(); strip < plan().strips; strip += block_.threads()) {
      if (strip * strip_bytes >= seat_.block_begin && strip * strip_bytes < seat_.end) continue;
      exchange_.await(Awaited::packets, [&] {
        const Cell cell = load_cell(cells + strip);
        partials[strip] = payload_of(cell);
        return has_stamp(cell, exchange_.stamp()) ? 0U : 1U << call_.team.rank;
      });
    }
  }

  /// The second pass.
  UB_KERNEL void finish(const Row& row, const Word* partials, float row_scale) {
    std::conditional_t<worker_lanes == 1, double, float> squares = 0;  // A long chain needs digits.
    std::uint32_t amax = 0;
    UB_NO_UNROLL
    for (std::uint32_t strip = own_lane(); strip < plan().strips; strip += worker_lanes) {
      squares += bits_as<float>(static_cast<std::uint32_t>(partials[strip]));
      amax = most(amax, static_cast<std::uint32_t>(partials[strip] >> 32));
    }
    const float factor = inverse_root(multiply_add(static_cast<float>(sum_over_lanes(squares)),
                                                   epilogue().inverse_hidden, epilogue().epsilon));
    if (epilogue().quantization == Quantization::fp8_per_token) {
      // Rounding keeps the order, so the largest product gives the largest output.
      const float largest = bits_as<float>(max_over_lanes(amax)) * factor;
      row_scale = token_scale(Format::decode(Format::encode(largest)));
    }
    const Divisor by_row_scale(epilogue().quantization == Quantization::none ? 1 : row_scale);

    const Values<Format>* held = held_;
    UB_NO_UNROLL
    for (std::uint32_t strip = seat_.begin; strip < seat_.end; strip += seat_.stride, ++held) {
      const Spot spot = Seat::spot(strip, seat_.end);
      Values<Format> values = spot.bytes != 0 ? *held : Values<Format>{};
      UB_UNROLL
      for (float& value : values.at) value *= factor;
      const Piece normed = encode_piece(values);
      if (call_.output() != nullptr)
        route_.template put<is_aligned>(side::output, row, spot, normed);
      if (epilogue().quantization == Quantization::none) continue;
      constexpr auto width = static_cast<std::uint32_t>(sizeof(Bits));
      quantize(
          epilogue(), decode_piece<Format>(normed), {spot.offset / width, spot.bytes / width},
          row_scale, by_row_scale,
          [&](Spot place, const auto& codes) {
            route_.template put<is_aligned>(side::quantized, row, place, codes);
          },
          [&](std::uint32_t group, auto bits) { route_.put_scale(row, group, bits); });
    }
  }

  Block& block_;
  const Call& call_;
  Exchange<Block>& exchange_;
  Route& route_;
  HeldRow<Format>& held_;
  Seat seat_;
};

/// Takes the unrolled loops where the buffers allow it.
template <class Format, class Unrolled, class Block, class Route>
UB_KERNEL void norm_rows(Block& block, const Call& call, Exchange<Block>& exchange, Route& route,
                         bool is_aligned, std::size_t first_row, Range numbers) {
  HeldRow<Format> held;
  if constexpr (Unrolled::is_aligned) {
    if (is_aligned) {
      return RowNorm<Format, Unrolled, Block, Route>(block, call, exchange, route, held)
          .run(first_row, numbers);
    }
  }
  RowNorm<Format, NoUnrolling, Block, Route>(block, call, exchange, route, held)
      .run(first_row, numbers);
}

}  // namespace ub::detail
