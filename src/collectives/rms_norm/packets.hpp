#pragma once

// The fused call by packets, in two exchanges and with no barrier:
//
// 1. Each rank pushes each row of its input to that row's owner.
// 2. The owner adds them up, with the bias and its residual, and pushes the new residual and each
//    strip's statistics to every rank, itself included.
// 3. Every rank norms and quantises every row.
//
// Workers take strips one by one, and a row's strips may be in any blocks. They travel whole, with
// zeros past the end of a row. A strip of the caller's buffers is read and written by one worker
// only, so an output may be an input.
//
// Outputs are written before the block has seen every header. No peer reads them, and a mismatch
// then turns them into NaN.

#include "collectives/rms_norm/epilogue.hpp"
#include "collectives/rms_norm/own_buffers.hpp"
#include "collectives/rms_norm/poison.hpp"
#include "collectives/rms_norm/shard_packets.hpp"
#include "protocol/packet_steps.hpp"

namespace ub::detail {

/// One worker's PacketSteps.
template <class V, class Block>
class PacketNorm {
  using Format = typename V::Format;
  static constexpr bool is_aligned = V::is_fast_path;
  static constexpr int unaligned_batch = is_cuda ? 3 : 1;
  /// The peers that it polls at once.
  static constexpr int batch = is_aligned ? BatchingFor<V::most_ranks>::batch : unaligned_batch;

 public:
  UB_DEVICE PacketNorm(Block& block, const NormCall& call, Exchange<Block>& exchange)
      : block_(block),
        call_(call),
        exchange_(exchange),
        packets_(call, exchange),
        norm_(call),
        runs_(block, call) {}

  [[nodiscard]] UB_DEVICE bool fills(int sender, std::uint32_t index) const {
    return packets_.is_used(sender, index);
  }

  UB_DEVICE void load() {
    strip_ = runs_.other(0);
    fragment_ = load_input(runs_.others() != 0);
  }

  UB_DEVICE void send() {
    if (runs_.others() == 0) return;
    UB_NO_UNROLL
    for (std::uint32_t next = 1;; ++next) {
      packets_.send_input(strip_, fragment_);
      if (next == runs_.others()) return;
      strip_ = runs_.other(next);
      fragment_ = load_input(true);
    }
  }

  /// Adds up this rank's rows.
  UB_DEVICE void relay() {
    clear_scale_padding(block_, call_);
    UB_NO_UNROLL
    for (std::uint32_t i = 0; i < runs_.owned(); ++i) {
      const Strip strip = runs_.own(i);
      const Position& position = strip.position;
      const Fragment own = load_fragment<is_aligned>(call_.input(), position.at, position.bytes);
      const Fragment old = norm_.load_residual(position);
      const Fragment weights = norm_.load_weights(position);
      const Fragment sum = packets_.template sum_of_inputs<V, batch>(strip, own);
      if (!whole_worker_is_ok()) return;  // Peers must not take what follows for a result.
      const Fragment residual = norm_.new_residual(position, sum, old);
      packets_.template send_residual<V::most_ranks>(strip, residual);
      packets_.send_statistics(
          strip, bits_as<Word>(norm_.statistics_of_strip(position, residual, weights)));
    }
  }

  UB_DEVICE void receive() {
    const float global_scale = norm_.load_global_scale();
    RowScales scales{};
    std::uint32_t scaled_row = max_rows;
    UB_NO_UNROLL
    for (std::uint32_t i = 0; i < runs_.size(); ++i) {
      const Strip strip = runs_.any(i);
      const Fragment weights = norm_.load_weights(strip.position);
      const bool is_new_row = strip.row != scaled_row;
      Word first_statistics = 0;
      const Fragment residual = packets_.receive_residual(strip, is_new_row, first_statistics);
      if (is_new_row) {
        scales = norm_.scales(global_scale, [&](std::uint32_t number) {
          return number < worker_lanes ? first_statistics
                                       : packets_.receive_statistics(strip, number);
        });
        scaled_row = strip.row;
      }
      if (!whole_worker_is_ok()) return;
      finish_own_strip(norm_, strip.row, strip.position, residual, weights, scales);
    }
  }

  UB_DEVICE bool has_succeeded() { return exchange_.all_ok(); }

  UB_DEVICE void poison() const {
    UB_NO_UNROLL
    for (std::uint32_t i = 0; i < runs_.size(); ++i) {
      const Strip strip = runs_.any(i);
      poison_strip(call_, strip.row, strip.position.offset / strip_bytes * strip_bytes);
    }
  }

 private:
  [[nodiscard]] UB_DEVICE Fragment load_input(bool exists) const {
    const Position& position = strip_.position;
    return load_fragment<is_aligned>(call_.input(), position.at, exists ? position.bytes : 0);
  }
  [[nodiscard]] UB_DEVICE bool whole_worker_is_ok() const { return all_lanes(exchange_.ok()); }

  const Block& block_;
  const NormCall& call_;
  Exchange<Block>& exchange_;
  ShardPackets<Block> packets_;
  Norm<Format, is_aligned> norm_;
  StripRuns runs_;
  Strip strip_{};  ///< The next to send.
  Fragment fragment_{};
};

using NormPacketKernel = PacketKernel<NormByAlignment, PacketNorm, cuda_wide_threads>;

}  // namespace ub::detail
