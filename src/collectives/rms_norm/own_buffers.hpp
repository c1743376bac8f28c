#pragma once

#include "collectives/rms_norm/epilogue.hpp"
#include "collectives/rms_norm/scales.hpp"

namespace ub::detail {

/// The sink of `Norm::finish` for this rank's own buffers.
template <bool IsAligned>
struct OwnBuffers {
  const NormCall& call;

  template <std::uint32_t Bytes>
  UB_DEVICE void put(int which, std::size_t at, std::uint32_t bytes,
                     const RawBytes<Bytes>& raw) const {
    store_raw<IsAligned>(call.buffers[which], at, bytes, raw);
  }

  UB_DEVICE void put_residual(std::uint32_t row, const Position& position,
                              const Fragment& residual) const {
    if (call.epilogue.holds_residual(row)) put_held_residual(position, residual);
  }
  /// For a row whose residual this rank is known to hold, such as one that it owns.
  UB_DEVICE void put_held_residual(const Position& position, const Fragment& residual) const {
    std::byte* own = call.buffers[slot::residual_out];
    store_raw<IsAligned>(own, position.at - call.epilogue.residual_skip,
                         own != nullptr ? position.bytes : 0, residual);
  }

  template <class Bits>
  UB_DEVICE void put_scale(std::uint32_t row, std::uint32_t group, Bits bits, std::uint32_t member,
                           std::uint32_t /*members*/) const {
    if (member != 0) return;
    store_scale<IsAligned>(call.buffers[slot::scales], scale_index(call.epilogue, row, group),
                           bits);
  }
};

/// Writes every output of a strip into this rank's own buffers, given its new residual.
template <class Format, bool IsAligned>
UB_DEVICE void finish_own_strip(const Norm<Format, IsAligned>& norm, std::uint32_t row,
                                const Position& position, const Fragment& residual,
                                const Fragment& weights, const RowScales& scales) {
  const OwnBuffers<IsAligned> sink{norm.call()};
  sink.put_residual(row, position, residual);
  const Values<Format> products =
      norm.products(position, decode_fragment<Format>(residual), weights);
  with_quantization(norm.call().epilogue, [&](auto kind) {
    norm.finish(kind, row, position, products, scales, sink);
    if (kind.value == Quantization::fp8_per_token && position.offset < strip_bytes)
      norm.finish_row(row, scales, sink);
  });
}

}  // namespace ub::detail
