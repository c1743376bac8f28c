#pragma once

// The arithmetic of bias, residual, RMSNorm and quantisation, for every algorithm.
//
// Each strip's new residual is measured: its sum of squares, and the largest of its products with
// the weights. A row's statistics give its factor and, since rounding keeps the order, its largest
// output too. So those who have its strips meet only once. Squares are added up within each strip
// and then over the strips, always in the same order, so that no bit depends on who had a strip.

#include "collectives/rms_norm/quantize.hpp"

namespace ub::detail {

/// Of a strip or a row.
struct RowStatistics {
  float squares;
  std::uint32_t amax;  ///< A float's bits, which order as it does, with NaN above all.
};

/// The RowStatistics of each strip of the rows that a block has, for two iterations.
struct SharedStatistics {
  Word of[2][max_strips];
};

/// What is the same throughout a row.
struct RowScales {
  float factor;
  float scale;  ///< The row's own under `fp8_per_token`, and else the global one.
};

/// A whole worker makes each call together. `IsAligned` is that of `load_fragment`.
template <class Format, bool IsAligned>
class Norm {
 public:
  UB_DEVICE explicit Norm(const NormCall& call) : call_(call), epilogue_(call.epilogue) {}

  [[nodiscard]] UB_DEVICE const NormCall& call() const { return call_; }
  [[nodiscard]] UB_DEVICE bool is_per_token() const {
    return epilogue_.quantization == Quantization::fp8_per_token;
  }

  [[nodiscard]] UB_DEVICE float load_global_scale() const {
    return epilogue_.global_scale != nullptr ? load_uncached(epilogue_.global_scale) : 1;
  }

  /// Of a row whose residual this rank holds. Without a residual, it gives what adds nothing.
  [[nodiscard]] UB_DEVICE Fragment load_residual(const Position& position) const {
    return load_fragment<IsAligned>(epilogue_.residual, position.at - epilogue_.residual_skip,
                                    epilogue_.residual != nullptr ? position.bytes : 0,
                                    negative_zeros<Format>());
  }

  /// fp32 weights for 16-bit data come in two halves, and `products` loads the second.
  [[nodiscard]] UB_DEVICE Fragment load_weights(const Position& position,
                                                std::uint32_t half = 0) const {
    const std::uint32_t ratio = has_wide_weights() ? 2 : 1;
    const std::uint32_t skipped = least(ratio * position.bytes, half * fragment_bytes);
    return load_constant_fragment<IsAligned>(
        epilogue_.weight, ratio * position.offset + half * fragment_bytes,
        IsAligned ? position.bytes : least(ratio * position.bytes - skipped, fragment_bytes));
  }

  [[nodiscard]] UB_DEVICE Fragment new_residual(const Position& position, Fragment sum,
                                                const Fragment& old) const {
    if (epilogue_.bias != nullptr) [[unlikely]] {
      sum = add_fragments<Format>(
          sum, load_constant_fragment<IsAligned>(epilogue_.bias, position.offset, position.bytes));
    }
    return add_fragments<Format>(sum, old);
  }

  [[nodiscard]] UB_DEVICE Values<Format> products(const Position& position,
                                                  const Values<Format>& residual,
                                                  const Fragment& weights) const {
    Values<Format> values;
    if (has_wide_weights()) [[unlikely]] {
      const Fragment rest = load_weights(position, 1);
      UB_UNROLL
      for (int i = 0; i < count / 2; ++i) {
        values.at[i] = bits_as<float>(weights.units[i]);
        values.at[count / 2 + i] = bits_as<float>(rest.units[i]);
      }
    } else {
      values = decode_fragment<Format>(weights);
    }
    UB_UNROLL
    for (int i = 0; i < count; ++i)
      values.at[i] = (values.at[i] + epilogue_.weight_offset) * residual.at[i];
    return values;
  }

  /// Of a strip. `products()` is called only where they matter.
  template <class Products>
  [[nodiscard]] UB_DEVICE RowStatistics statistics_of_strip(const Values<Format>& residual,
                                                            Products products) const {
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
    RowStatistics statistics{sum_over_lanes(squares[0]), 0};
    if (is_per_token()) statistics.amax = max_over_lanes(largest_magnitude<count>(products().at));
    return statistics;
  }

  [[nodiscard]] UB_DEVICE RowStatistics statistics_of_strip(const Position& position,
                                                            const Fragment& residual,
                                                            const Fragment& weights) const {
    const Values<Format> values = decode_fragment<Format>(residual);
    return statistics_of_strip(values, [&] { return products(position, values, weights); });
  }

  /// `statistics_of(strip)` gives a strip's RowStatistics, as a word. Each lane asks for other
  /// strips.
  template <class StatisticsOf>
  [[nodiscard]] UB_DEVICE RowScales scales(float global_scale, StatisticsOf statistics_of) const {
    std::conditional_t<worker_lanes == 1, double, float> squares = 0;  // A long chain needs digits.
    std::uint32_t amax = 0;
    UB_NO_UNROLL
    for (std::uint32_t strip = own_lane(); strip < call_.row_plan.strips.value;
         strip += worker_lanes) {
      const auto found = bits_as<RowStatistics>(statistics_of(strip));
      squares += found.squares;
      amax = most(amax, found.amax);
    }
    // NOLINTBEGIN(readability-redundant-casting): on the host the sum is a double
    const float factor = inverse_root<width == 4>(multiply_add(
        static_cast<float>(sum_over_lanes(squares)), epilogue_.inverse_hidden, epilogue_.epsilon));
    // NOLINTEND(readability-redundant-casting)
    if (!is_per_token()) return {factor, global_scale};
    const float largest = bits_as<float>(max_over_lanes(amax)) * factor;
    return {factor, token_scale(Format::decode(Format::encode(largest)))};
  }

  /// Hands the normed and the quantised outputs to a sink, which has `put(slot, at, bytes, raw)`
  /// and `put_scale(row, group, bits, member, members)`. The lanes of a group call that together.
  template <Quantization Kind, class Sink>
  UB_DEVICE void finish(Quantizing<Kind> /*kind*/, std::uint32_t row, const Position& position,
                        Values<Format> products, const RowScales& scales, const Sink& sink) const {
    UB_UNROLL
    for (float& value : products.at) value *= scales.factor;
    const Fragment normed = encode_fragment(products);
    if (call_.output() != nullptr) sink.put(slot::output, position.at, position.bytes, normed);
    const auto put_codes = [&]<std::uint32_t Bytes>(const RawBytes<Bytes>& codes) {
      constexpr std::uint32_t ratio = fragment_bytes / Bytes;
      sink.put(slot::quantized, position.at / ratio, position.bytes / ratio, codes);
    };
    const auto put_scale = [&](std::uint32_t group, auto bits, std::uint32_t members) {
      sink.put_scale(row, group, bits, own_lane() % members, members);
    };
    quantize<Kind>(epilogue_, decode_fragment<Format>(normed), position.offset / width,
                   position.bytes / width, scales.scale, put_codes, put_scale);
  }

  /// For the worker that has a row's first strip.
  template <class Sink>
  UB_DEVICE void finish_row(std::uint32_t row, const RowScales& scales, const Sink& sink) const {
    if (is_per_token())
      sink.put_scale(row, 0, bits_as<std::uint32_t>(scales.scale), own_lane(), worker_lanes);
  }

 private:
  static constexpr int count = Values<Format>::count;
  static constexpr std::uint32_t width = sizeof(typename Format::Bits);

  [[nodiscard]] UB_DEVICE bool has_wide_weights() const {
    return width == 2 && epilogue_.weight_is_f32;
  }

  const NormCall& call_;
  const Epilogue& epilogue_;
};

}  // namespace ub::detail
