#pragma once

#include "collectives/kernel/pieces.hpp"
#include "collectives/kernel/scales.hpp"

namespace ub::detail {

/// The sink of `Norm::finish`, for this rank's own buffers.
template <bool IsAligned>
struct OwnBuffers {
  const Call& call;

  template <std::uint32_t Bytes>
  UB_KERNEL void put(int which, std::size_t at, std::uint32_t bytes,
                     const Chunk<Bytes>& chunk) const {
    store_chunk<IsAligned>(call.buffers[which], at, bytes, chunk);
  }

  template <class Bits>
  UB_KERNEL void put_scale(std::uint32_t row, std::uint32_t group, Bits bits, std::uint32_t member,
                           std::uint32_t /*members*/) const {
    if (member != 0) return;
    store_scale<IsAligned>(call.buffers[side::scales], scale_index(call.epilogue, row, group),
                           bits);
  }
};

}  // namespace ub::detail
