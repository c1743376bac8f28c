#pragma once

// The fused call in one kernel and one exchange of packets, for the fewest rows: each rank pushes
// its whole input to every peer, and then adds up and norms every row by itself. Where the residual
// is sharded, a row's owner pushes that row's residual too, into the packets that follow the
// input's.
//
// A strip of the caller's buffers is read and written by one worker only, so an output may be an
// input. Outputs are written before the block has seen every header. No peer reads them, and a
// mismatch then turns them into NaN.

#include "collectives/rms_norm/own_buffers.hpp"
#include "collectives/rms_norm/poison.hpp"
#include "collectives/rms_norm/row_meeting.hpp"
#include "collectives/rms_norm/strip_packets.hpp"
#include "protocol/packet_steps.hpp"

namespace ub::detail {

/// One worker's PacketSteps. Most calls give it one strip, whose operands it loads on entry and
/// keeps in registers to the end.
template <class V, class Block>
class OneShotNorm {
  using Format = typename V::Format;
  static constexpr bool is_aligned = V::is_fast_path;
  /// The peers that it polls at once.
  static constexpr int batch = is_aligned ? BatchingFor<V::most_ranks>::batch : 1;

 public:
  UB_DEVICE OneShotNorm(Block& block, const NormCall& call, Exchange<Block>& exchange)
      : block_(block),
        call_(call),
        exchange_(exchange),
        packets_(call, exchange),
        norm_(call),
        tile_(block, call) {}

  [[nodiscard]] UB_DEVICE bool fills(int sender, std::uint32_t index) const {
    const std::uint32_t strips = call_.row_plan.strips.value;
    if (sender == call_.team.rank) return call_.row_plan.spans_blocks() && index < rows() * strips;
    const auto residuals = call_.epilogue.is_sharded ? call_.shards.of(sender).size() : 0;
    return index < (rows() + residuals) * strips * strip_packets;
  }

  UB_DEVICE void load() {
    if (!has_work(first_row())) return;
    held_ = load_strip(first_row(), tile_.begin);
    global_scale_ = norm_.load_global_scale();
  }

  UB_DEVICE void send() const {
    if (!has_work(first_row())) return;
    send(first_row(), held_);
    UB_NO_UNROLL
    for (std::uint32_t row = first_row(), strip = tile_.begin + strip_bytes;;
         strip += strip_bytes) {
      if (strip >= tile_.end) {
        row += call_.row_plan.rows_at_once;
        strip = tile_.begin;
      }
      if (row >= rows()) return;
      send(row, load_strip(row, strip));
    }
  }

  UB_DEVICE void receive() {
    UB_NO_UNROLL
    for (std::uint32_t start = tile_.first_row, iteration = 0; start < rows();
         start += call_.row_plan.rows_at_once, ++iteration) {
      norm_row(start + tile_.row_in_block, iteration);
    }
    clear_scale_padding(block_, call_);
  }

  UB_DEVICE bool has_succeeded() { return exchange_.all_ok(); }

  UB_DEVICE void poison() const {
    tile_.for_each_strip(call_.row_plan, {0, rows()}, [&](std::uint32_t row, std::uint32_t strip) {
      poison_strip(call_, row, strip);
    });
  }

 private:
  /// A lane's part of a strip.
  struct HeldStrip {
    Position position;
    Fragment input;
    Fragment old;
    Fragment weights;
  };

  [[nodiscard]] UB_DEVICE std::uint32_t rows() const { return call_.epilogue.rows; }
  [[nodiscard]] UB_DEVICE std::uint32_t first_row() const {
    return tile_.first_row + tile_.row_in_block;
  }
  [[nodiscard]] UB_DEVICE bool has_work(std::uint32_t row) const {
    return row < rows() && tile_.has_strips();
  }
  /// Of a strip among the packets, where those of its row are the `row`th.
  [[nodiscard]] UB_DEVICE std::uint32_t place_of(std::uint32_t row, const HeldStrip& strip) const {
    return row * call_.row_plan.strips.value + strip.position.offset / strip_bytes;
  }

  [[nodiscard]] UB_DEVICE HeldStrip load_strip(std::uint32_t row, std::uint32_t strip) const {
    const Position position = position_of(call_.epilogue, row, strip, tile_.end);
    return {position, load_fragment<is_aligned>(call_.input(), position.at, position.bytes),
            call_.epilogue.holds_residual(row) ? norm_.load_residual(position) : Fragment{},
            norm_.load_weights(position)};
  }

  UB_DEVICE void send(std::uint32_t row, const HeldStrip& strip) const {
    packets_.template send_to_peers<V::most_ranks>(place_of(row, strip), strip.input);
    if (call_.epilogue.is_sharded && call_.epilogue.holds_residual(row)) [[unlikely]] {
      packets_.template send_to_peers<V::most_ranks>(
          place_of(rows() + row - call_.epilogue.first_held, strip), strip.old);
    }
  }

  /// Goes through the worker's strips for their statistics, and finishes the last. Then it adds up
  /// the others a second time, and finishes them. Every thread must call it.
  UB_DEVICE void norm_row(std::uint32_t row, std::uint32_t iteration) {
    const RowMeeting meeting(block_, call_, exchange_, tile_, row, iteration);
    const std::uint32_t last = call_.row_plan.strips_per_worker - 1;
    RowScales scales{};
    UB_NO_UNROLL
    for (std::uint32_t step = 0; step <= 2 * last; ++step) {
      const std::uint32_t strip =
          tile_.begin + (step <= last ? step : step - last - 1) * strip_bytes;
      const bool has_strip = row < rows() && strip < tile_.end;
      Fragment residual{};
      if (has_strip) {
        if (iteration + step != 0) held_ = load_strip(row, strip);
        residual = new_residual(row);
        if (step <= last) {
          meeting.put(strip / strip_bytes,
                      norm_.statistics_of_strip(held_.position, residual, held_.weights));
        }
      }
      if (step == last) {
        meeting.sync();
        if (has_work(row)) scales = norm_.scales(global_scale_, meeting);
      }
      if (has_strip && step >= last)
        finish_own_strip(norm_, row, held_.position, residual, held_.weights, scales);
    }
  }

  [[nodiscard]] UB_DEVICE Fragment new_residual(std::uint32_t row) {
    if (!call_.epilogue.holds_residual(row)) [[unlikely]] {
      const int owner = call_.owner_of(row);
      const auto in_shard = static_cast<std::uint32_t>(row - call_.shards.of(owner).begin);
      held_.old = packets_.receive(owner, place_of(rows() + in_shard, held_));
    }
    const Fragment sum = packets_.template sum<V, batch>(place_of(row, held_), held_.input);
    // Other blocks of the row must not take the statistics of an unfinished sum for real ones.
    if (!all_lanes(exchange_.ok())) return fragment_of<Format>(Format::nan);
    return norm_.new_residual(held_.position, sum, held_.old);
  }

  Block& block_;
  const NormCall& call_;
  Exchange<Block>& exchange_;
  StripPackets<Block> packets_;
  Norm<Format, is_aligned> norm_;
  WarpTile tile_;
  HeldStrip held_{};
  float global_scale_ = 1;
};

struct NormOneShotKernel {
  using Parameters = NormCall;

  /// With one peer, a block of many threads can take a whole row at once. More peers' packets need
  /// twice the registers. Every variant for one peer has the same threads, as the plan is the same.
  static constexpr int cuda_threads_for(int ranks) {
    return ranks <= 2 ? cuda_many_threads : cuda_wide_threads;
  }

  static auto with_variant(const KernelKey& key, auto visit) {
    if (!is_cuda || key.is_aligned || key.ranks > 2)
      return NormByAlignment::with_variant(key, visit);
    return with_float_format(key.type, [&]<class F>(F /*format*/) {
      return visit(Variant<F, (is_cuda ? 2 : max_node_ranks)>{});
    });
  }

  template <class V, class Block>
  UB_DEVICE static void run(Block& block, const NormCall& call) {
    run_by_packets<OneShotNorm<V, Block>>(block, call);
  }
};

}  // namespace ub::detail
