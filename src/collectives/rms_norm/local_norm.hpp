#pragma once

// The second kernel of a fused call by packets. A plain all-reduce has left the sum in this rank's
// own section of its staging area. This kernel norms it, and waits for no peer.
//
// That is faster than one kernel for both. An all-reduce spreads a row over many blocks, while a
// norm wants it in one. And this kernel starts while the ranks still exchange their inputs.

#include "collectives/rms_norm/own_buffers.hpp"
#include "collectives/rms_norm/poison.hpp"
#include "protocol/exchange.hpp"

namespace ub::detail {

/// One worker's part in a block's rows. It alone reads and writes its strips, so an output may be
/// the residual.
template <class V, class Block>
class LocalNorm {
  using Format = typename V::Format;

 public:
  UB_DEVICE LocalNorm(Block& block, const NormCall& call)
      : block_(block), call_(call), norm_(call) {}

  /// Norms the block's only row, of which it holds `V::depth` strips in registers. This and the
  /// next close the call, and give false if the all-reduce has failed.
  UB_DEVICE bool norm_in_registers() {
    const std::uint32_t row = block_.index();
    const std::uint32_t stride = block_.threads() / worker_lanes * strip_bytes;
    const std::uint32_t first = block_.thread() / worker_lanes * strip_bytes;
    Strip strips[V::depth];
    Fragment sums[V::depth];
    UB_UNROLL
    for (int d = 0; d < V::depth; ++d) strips[d] = load_operands(row, first + d * stride);
    await_sum();
    UB_UNROLL
    for (int d = 0; d < V::depth; ++d) sums[d] = load_sum(strips[d]);
    const bool has_failed = has_first_kernel_failed(block_, call_);
    UB_UNROLL
    for (int d = 0; d < V::depth; ++d) measure(add(strips[d], sums[d]));
    const bool has_succeeded = !block_.any(has_failed);
    close_call(block_, call_);
    if (!has_succeeded) [[unlikely]]
      return false;
    const RowScales scales = row_scales();
    UB_UNROLL
    for (int d = 0; d < V::depth; ++d) finish(row, strips[d], scales);
    return true;
  }

  /// Norms any number of rows, and loads each twice.
  UB_DEVICE bool norm_in_two_passes() {
    await_sum();
    const bool has_succeeded = !block_.any(has_first_kernel_failed(block_, call_));
    const std::uint32_t rows = has_succeeded ? call_.epilogue.rows : 0;
    UB_NO_UNROLL
    for (std::uint32_t row = block_.index(); row < rows; row += call_.plan.grid) {
      const auto pass = [&](auto visit) {
        for_each_own_strip(block_, call_.epilogue, [&](std::uint32_t at, std::uint32_t /*place*/) {
          Strip strip = load_operands(row, at);
          visit(add(strip, load_sum(strip)));
        });
        block_.sync();
      };
      pass([&](const Strip& strip) { measure(strip); });
      const RowScales scales = row_scales();
      pass([&](const Strip& strip) { finish(row, strip, scales); });
    }
    close_call(block_, call_);
    return has_succeeded;
  }

 private:
  /// A lane's part of a strip.
  struct Strip {
    Position position;
    Fragment residual;
    Fragment weights;
  };

  /// The all-reduce lets this kernel start only once the kernels before it have ended. So only the
  /// sum, and outputs that may replace the input, need this wait.
  UB_DEVICE void await_sum() {
    global_scale_ = norm_.load_global_scale();
    await_previous_kernel();
    let_next_kernel_start();
  }

  [[nodiscard]] UB_DEVICE Strip load_operands(std::uint32_t row, std::uint32_t at) const {
    const Epilogue& epilogue = call_.epilogue;
    const Position position = position_of(epilogue, row, at, epilogue.pitches[slot::input]);
    // Before the wait, this multiprocessor's cache may hold older weights.
    return {position, norm_.load_residual(position),
            load_fragment<V::is_fast_path>(epilogue.weight, position.offset, position.bytes)};
  }
  [[nodiscard]] UB_DEVICE Fragment load_sum(const Strip& strip) const {
    return load_fragment<V::is_fast_path>(call_.input(), strip.position.at, strip.position.bytes);
  }
  /// Turns the strip's old residual into the new one.
  UB_DEVICE const Strip& add(Strip& strip, const Fragment& sum) const {
    strip.residual = norm_.new_residual(strip.position, sum, strip.residual);
    return strip;
  }

  [[nodiscard]] UB_DEVICE Word* statistics() const {
    return block_.template shared<SharedStatistics>().of[0];
  }
  UB_DEVICE void measure(const Strip& strip) const {
    const RowStatistics found =
        norm_.statistics_of_strip(strip.position, strip.residual, strip.weights);
    if (own_lane() == 0) statistics()[strip.position.offset / strip_bytes] = bits_as<Word>(found);
  }
  [[nodiscard]] UB_DEVICE RowScales row_scales() const {
    return norm_.scales(global_scale_, [&](std::uint32_t strip) { return statistics()[strip]; });
  }
  UB_DEVICE void finish(std::uint32_t row, const Strip& strip, const RowScales& scales) const {
    finish_own_strip(norm_, row, strip.position, strip.residual, strip.weights, scales);
  }

  Block& block_;
  const NormCall& call_;
  Norm<Format, V::is_fast_path> norm_;
  float global_scale_ = 1;
};

/// A thread runs each instruction once, so every branch and every look at a parameter shows. On a
/// GPU, aligned calls therefore have a variant for each quantisation and depth.
template <class F, Quantization Kind, int Depth>
struct InRegisters : Variant<F, max_node_ranks, true> {
  static constexpr Quantization quantization = Kind;
  static constexpr int depth = Depth;
};

struct LocalNormKernel {
  using Parameters = NormCall;
  static constexpr int cuda_threads = cuda_many_threads;
  static constexpr std::uint32_t cuda_workers = cuda_threads / warp_threads;
  /// Two depths for each quantisation, of which this is the last.
  static constexpr int forms = 2 * (static_cast<int>(Quantization::mxfp8) + 1);

  /// Whether it has code for a call. Ranks answer alike.
  static bool takes(const NormCall& call) {
    const Epilogue& epilogue = call.epilogue;
    return epilogue.rows != 0 && epilogue.rows <= max_grid && !epilogue.is_sharded &&
           epilogue.bias == nullptr && !epilogue.weight_is_f32 &&
           call.row_plan.strips.value <= 2 * cuda_workers;
  }

  static int form_of(const NormCall& call) {
    return 2 * static_cast<int>(call.epilogue.quantization) +
           (call.row_plan.strips.value > cuda_workers ? 1 : 0);
  }

  static auto with_variant(const KernelKey& key, auto visit) {
    return with_float_format(key.type, [&]<class F>(F /*format*/) {
      if constexpr (is_cuda) {
        if (key.is_aligned) return with_form<F>(key.form, visit);
      }
      return visit(Variant<F>{});
    });
  }

  template <class V, class Block>
  UB_DEVICE static void run(Block& block, const NormCall& call) {
    if constexpr (V::is_fast_path) {
      if constexpr (V::quantization >= Quantization::fp8_per_group)
        clear_scale_padding(block, call);
      const NormCall known = with_constants<V>(call);
      if (LocalNorm<V, Block>(block, known).norm_in_registers()) [[likely]]
        return;
    } else {
      clear_scale_padding(block, call);
      if (LocalNorm<V, Block>(block, call).norm_in_two_passes()) return;
    }
    UB_NO_UNROLL
    for (std::size_t row = block.index(); row < call.epilogue.rows; row += call.plan.grid)
      poison_rows(block, call, {row, row + 1});
  }

 private:
  template <class F, int Form = 0>
  static auto with_form(int form, auto visit) {
    if constexpr (Form + 1 < forms) {
      if (form != Form) return with_form<F, Form + 1>(form, visit);
    }
    return visit(InRegisters<F, static_cast<Quantization>(Form / 2), Form % 2 + 1>{});
  }

  /// The same call. What `takes` and the variant have settled is constant, and the compiler drops
  /// both the copy and the tests of those members.
  template <class V>
  UB_DEVICE static NormCall with_constants(NormCall call) {
    Epilogue& epilogue = call.epilogue;
    epilogue.quantization = V::quantization;
    epilogue.bias = nullptr;
    epilogue.weight_is_f32 = false;
    epilogue.first_held = 0;
    epilogue.residual_skip = 0;
    return call;
  }
};

}  // namespace ub::detail
