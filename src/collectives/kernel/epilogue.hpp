#pragma once

// The arithmetic of bias, residual, RMSNorm and quantisation, for every algorithm.
//
// Each strip's new residual is measured: its sum of squares, and the largest of its products with
// the weights. A row's measures give its factor and, since rounding keeps the order, its largest
// output too. So those who have its strips meet only once. Squares are added up within each strip
// and then over the strips, always in the same order, so that no bit depends on who had a strip.

#include "collectives/kernel/quantize.hpp"

namespace ub::detail {

/// Of a strip or a row.
struct Measure {
  float squares;
  std::uint32_t amax;  ///< A float's bits, which order as it does, with NaN above all.
};

/// What is the same throughout a row.
struct RowScales {
  float factor;
  float scale;  ///< The row's own under `fp8_per_token`, and else the global one.
  Divisor by_scale;
};

/// A whole worker makes each call together. `IsAligned` is that of `load_piece`.
template <class Format, bool IsAligned>
class Norm {
 public:
  UB_KERNEL explicit Norm(const Call& call) : call_(call), epilogue_(call.epilogue) {}

  [[nodiscard]] UB_KERNEL bool is_per_token() const {
    return epilogue_.quantization == Quantization::fp8_per_token;
  }

  [[nodiscard]] UB_KERNEL float load_global_scale() const {
    return epilogue_.global_scale != nullptr ? load_uncached(epilogue_.global_scale) : 1;
  }

  /// Of a row that this rank owns. Without a residual, it gives what adds nothing.
  [[nodiscard]] UB_KERNEL Piece load_residual(const Spot& spot) const {
    return load_piece<IsAligned>(epilogue_.residual, spot.at - epilogue_.residual_skip,
                                 epilogue_.residual != nullptr ? spot.bytes : 0,
                                 negative_zeros<Format>());
  }

  /// fp32 weights for 16-bit data come in two halves, and `products` loads the second.
  [[nodiscard]] UB_KERNEL Piece load_weights(const Spot& spot, std::uint32_t half = 0) const {
    const std::uint32_t ratio = has_wide_weights() ? 2 : 1;
    const std::uint32_t skipped = least(ratio * spot.bytes, half * piece_bytes);
    return load_constant_piece<IsAligned>(
        epilogue_.weight, ratio * spot.offset + half * piece_bytes,
        IsAligned ? spot.bytes : least(ratio * spot.bytes - skipped, piece_bytes));
  }

  [[nodiscard]] UB_KERNEL Piece new_residual(const Spot& spot, Piece sum, const Piece& old) const {
    if (epilogue_.bias != nullptr) [[unlikely]] {
      sum = add_pieces<Format>(
          sum, load_constant_piece<IsAligned>(epilogue_.bias, spot.offset, spot.bytes));
    }
    return add_pieces<Format>(sum, old);
  }

  [[nodiscard]] UB_KERNEL Values<Format> products(const Spot& spot, const Values<Format>& residual,
                                                  const Piece& weights) const {
    Values<Format> values;
    if (has_wide_weights()) [[unlikely]] {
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
    for (int i = 0; i < count; ++i)
      values.at[i] = (values.at[i] + epilogue_.weight_offset) * residual.at[i];
    return values;
  }

  /// Of a strip. The products matter only if `is_per_token`.
  [[nodiscard]] UB_KERNEL Measure measure(const Values<Format>& residual,
                                          const Values<Format>& products) const {
    constexpr int chains = count > 8 ? 8 : 2;
    float squares[chains]{};
    UB_UNROLL
    for (int first = 0; first < count; first += chains) {
      UB_UNROLL
      for (int i = 0; i < chains; ++i) {
        squares[i] = multiply_add(residual.at[first + i], residual.at[first + i], squares[i]);
      }
    }
    UB_UNROLL
    for (int half = chains / 2; half > 0; half /= 2) {
      UB_UNROLL
      for (int i = 0; i < half; ++i) squares[i] += squares[half + i];
    }
    // On the GPU, a branch would cost more than it saves.
    const std::uint32_t amax = worker_lanes > 1 || is_per_token()
                                   ? max_over_lanes(largest_magnitude<count>(products.at))
                                   : 0;
    return {sum_over_lanes(squares[0]), amax};
  }

  /// `measure_of(strip)` gives a strip's Measure, as a word. Each lane asks for other strips.
  template <class MeasureOf>
  [[nodiscard]] UB_KERNEL RowScales scales(float global_scale, MeasureOf measure_of) const {
    std::conditional_t<worker_lanes == 1, double, float> squares = 0;  // A long chain needs digits.
    std::uint32_t amax = 0;
    UB_NO_UNROLL
    for (std::uint32_t strip = own_lane(); strip < call_.plan.rows.strips.value;
         strip += worker_lanes) {
      const auto found = bits_as<Measure>(measure_of(strip));
      squares += found.squares;
      amax = most(amax, found.amax);
    }
    amax = max_over_lanes(amax);
    // NOLINTBEGIN(readability-redundant-casting): on the host the sum is a double
    const float factor = inverse_root<width == 4>(multiply_add(
        static_cast<float>(sum_over_lanes(squares)), epilogue_.inverse_hidden, epilogue_.epsilon));
    // NOLINTEND(readability-redundant-casting)
    const float largest = Format::decode(Format::encode(bits_as<float>(amax) * factor));
    const float scale = is_per_token() ? token_scale(largest) : global_scale;
    return {factor, scale, Divisor(scale)};
  }

  /// Hands the normed and the quantised outputs to a sink, which has `put(side, at, bytes, chunk)`
  /// and `put_scale(row, group, bits, member, members)`. The lanes of a group call that together.
  template <Quantization Kind, class Sink>
  UB_KERNEL void finish(Quantizing<Kind> /*kind*/, std::uint32_t row, const Spot& spot,
                        Values<Format> products, const RowScales& scales, const Sink& sink) const {
    UB_UNROLL
    for (float& value : products.at) value *= scales.factor;
    const Piece normed = encode_piece(products);
    if (call_.output() != nullptr) sink.put(side::output, spot.at, spot.bytes, normed);
    const auto put_codes = [&]<std::uint32_t Bytes>(const Chunk<Bytes>& codes) {
      constexpr std::uint32_t ratio = piece_bytes / Bytes;
      sink.put(side::quantized, spot.at / ratio, spot.bytes / ratio, codes);
    };
    const auto put_scale = [&](std::uint32_t group, auto bits, std::uint32_t members) {
      sink.put_scale(row, group, bits, own_lane() % members, members);
    };
    quantize<Kind>(epilogue_, decode_piece<Format>(normed), spot.offset / width, spot.bytes / width,
                   scales.scale, scales.by_scale, put_codes, put_scale);
  }

  /// For the worker that has a row's first strip.
  template <class Sink>
  UB_KERNEL void finish_row(std::uint32_t row, const RowScales& scales, const Sink& sink) const {
    if (is_per_token())
      sink.put_scale(row, 0, bits_as<std::uint32_t>(scales.scale), own_lane(), worker_lanes);
  }

  /// To this rank's own buffer, if it has one.
  UB_KERNEL void store_residual(const Spot& spot, const Piece& residual) const {
    std::byte* own = call_.buffers[side::residual_out];
    store_chunk<IsAligned>(own, spot.at - epilogue_.residual_skip, own != nullptr ? spot.bytes : 0,
                           residual);
  }

 private:
  static constexpr int count = Values<Format>::count;
  static constexpr std::uint32_t width = sizeof(typename Format::Bits);

  [[nodiscard]] UB_KERNEL bool has_wide_weights() const {
    return width == 2 && epilogue_.weight_is_f32;
  }

  const Call& call_;
  const Epilogue& epilogue_;
};

}  // namespace ub::detail
