#pragma once

// A norm before the residual as well as after it, as in Gemma. Each needs the statistics of a whole
// row, so a plain all-reduce comes first, and this kernel follows it with a block for each row. It
// waits for no peer. A sum that has failed is NaN, and so is all that follows from it.

#include "collectives/rms_norm/own_buffers.hpp"

namespace ub::detail {

/// Its input is the sum, which lies in one of its outputs.
struct TwoNormsCall : NormCall {
  const std::byte* pre_weight;
};

/// One worker's part in a block's rows. It alone reads and writes its strips.
template <class V, class Block>
class TwoNorms {
  using Format = typename V::Format;
  static constexpr bool is_aligned = V::is_fast_path;

 public:
  UB_DEVICE TwoNorms(Block& block, const TwoNormsCall& call)
      : block_(block), call_(call), norm_(call) {}

  UB_DEVICE void finish(std::uint32_t row) const {
    const float factor = measure(row, 0, [&](const Position& at) { return sum(at); }).factor;
    const auto residual = [&](const Position& at) { return new_residual(at, factor); };
    const RowScales scales = measure(row, 1, residual);
    for_each_position(row, [&](const Position& at) {
      finish_own_strip(norm_, row, at, residual(at), norm_.load_weights(at), scales);
    });
  }

 private:
  template <class Visit>
  UB_DEVICE void for_each_position(std::uint32_t row, Visit visit) const {
    const Epilogue& epilogue = call_.epilogue;
    for_each_own_strip(block_, epilogue, [&](std::uint32_t strip, std::uint32_t /*place*/) {
      visit(position_of(epilogue, row, strip, epilogue.pitches[slot::input]));
    });
  }

  /// The two passes take turns with the shared statistics, so each needs only one barrier.
  template <class Load>
  [[nodiscard]] UB_DEVICE RowScales measure(std::uint32_t row, int pass, Load load) const {
    Word* statistics = block_.template shared<SharedStatistics>().of[pass];
    for_each_position(row, [&](const Position& at) {
      const RowStatistics found = norm_.statistics_of_strip(at, load(at), norm_.load_weights(at));
      if (own_lane() == 0) statistics[at.offset / strip_bytes] = bits_as<Word>(found);
    });
    block_.sync();
    return norm_.scales(global_scale_, [&](std::uint32_t strip) { return statistics[strip]; });
  }

  /// With the bias.
  [[nodiscard]] UB_DEVICE Fragment sum(const Position& at) const {
    return norm_.new_residual(at, load_fragment<is_aligned>(call_.input(), at.at, at.bytes),
                              negative_zeros<Format>());
  }

  [[nodiscard]] UB_DEVICE Fragment new_residual(const Position& at, float factor) const {
    Values<Format> values =
        norm_.products(at, decode_fragment<Format>(sum(at)),
                       load_constant_fragment<is_aligned>(call_.pre_weight, at.offset, at.bytes));
    UB_UNROLL
    for (float& value : values.at) value = multiply(value, factor);
    return add_fragments<Format>(encode_fragment(values), norm_.load_residual(at));
  }

  Block& block_;
  const TwoNormsCall& call_;
  Norm<Format, is_aligned> norm_;
  float global_scale_ = norm_.load_global_scale();
};

struct TwoNormsKernel {
  using Parameters = TwoNormsCall;
  static constexpr int cuda_threads = cuda_many_threads;

  static auto with_variant(const KernelKey& key, auto visit) {
    return with_local_variant(key, visit);
  }

  template <class V, class Block>
  UB_DEVICE static void run(Block& block, const TwoNormsCall& call) {
    await_previous_kernel();
    let_next_kernel_start();
    clear_scale_padding(block, call);
    const TwoNorms<V, Block> norms(block, call);
    UB_NO_UNROLL
    for (std::size_t row = block.index(); row < call.epilogue.rows; row += call.plan.grid)
      norms.finish(static_cast<std::uint32_t>(row));
  }
};

}  // namespace ub::detail
