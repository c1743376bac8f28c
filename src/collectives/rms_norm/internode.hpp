#pragma once

// The fused call across nodes: an owner's block takes one row at a time, and finishes it into this
// rank's own buffers.

#include "collectives/rms_norm/epilogue.hpp"
#include "collectives/rms_norm/held_row.hpp"
#include "collectives/rms_norm/own_buffers.hpp"
#include "collectives/rms_norm/poison.hpp"
#include "protocol/internode/steps.hpp"

namespace ub::detail {

/// The operands start at the first of the rows. Every thread must call it.
template <class Format, class Block>
UB_DEVICE void norm_owned_rows(Block& block, const NormCall& call, const Operands<Format>& operands,
                               Range rows) {
  const Epilogue& epilogue = call.epilogue;
  const std::uint32_t pitch = epilogue.pitches[slot::input];
  const Norm<Format, false> norm(call);
  const OwnBuffers<false> sink{call};
  const float global_scale = norm.load_global_scale();
  HeldRow<Format, Block> held(block);
  UB_NO_UNROLL
  for (auto row = static_cast<std::uint32_t>(rows.begin); row < rows.end; ++row) {
    // A quick worker starts on the next row while others still read this one's statistics.
    Word* statistics = block.template shared<SharedStatistics>().of[row % 2];
    for_each_own_strip(block, epilogue, [&](std::uint32_t strip, std::uint32_t place) {
      const Position position = position_of(epilogue, row, strip, pitch);
      const Fragment residual = norm.new_residual(
          position, operands.result(position.at - rows.begin * pitch, position.bytes),
          norm.load_residual(position));
      const Values<Format> values = decode_fragment<Format>(residual);
      const Values<Format> products = norm.products(position, values, norm.load_weights(position));
      const RowStatistics of_strip = norm.statistics_of_strip(values, [&] { return products; });
      if (own_lane() == 0) statistics[strip / strip_bytes] = bits_as<Word>(of_strip);
      held.put(place, products);
      sink.put_held_residual(position, residual);
    });
    block.sync();
    const RowScales scales =
        norm.scales(global_scale, [&](std::uint32_t strip) { return statistics[strip]; });
    with_quantization(epilogue, [&](auto quantization) {
      for_each_own_strip(block, epilogue, [&](std::uint32_t strip, std::uint32_t place) {
        norm.finish(quantization, row, position_of(epilogue, row, strip, pitch), held.get(place),
                    scales, sink);
      });
    });
    if (own_worker(block) == 0) norm.finish_row(row, scales, sink);
  }
}

/// The Results of InternodeKernel. Their unit is a row.
struct NormResults {
  using Parameters = NormCall;
  static_assert(max_hidden * sizeof(float) <= largest_partial_bytes);

  static auto with_variant(const KernelKey& key, auto visit) {
    return with_float_format(key.type, [&]<class F>(F /*format*/) { return visit(Variant<F>{}); });
  }

  UB_DEVICE static void while_waiting(auto& block, const NormCall& call) {
    clear_scale_padding(block, call);
  }

  /// Packed scales are in row-major order.
  UB_DEVICE static bool copy_rearranged(auto& block, const NormCall& call, int which, Range rows,
                                        Place to, Place from) {
    if (which != slot::scales || call.epilogue.scale_layout == ScaleLayout::row_major) return false;
    const Epilogue& epilogue = call.epilogue;
    const std::size_t width = epilogue.pitches[slot::scales] / epilogue.groups;
    const auto count = static_cast<std::uint32_t>(rows.size()) * epilogue.groups;
    UB_NO_UNROLL
    for (std::uint32_t i = block.thread(); i < count; i += block.threads()) {
      const std::size_t index =
          scale_index(epilogue, rows.begin + i / epilogue.groups, i % epilogue.groups);
      store_any(to.data + (to.is_packed ? i : index) * width, width,
                load_any<std::uint32_t>(from.data + (from.is_packed ? i : index) * width, width));
    }
    return true;
  }

  UB_DEVICE static void finish(auto& block, const NormCall& call, const auto& operands, Range rows,
                               Place /*output*/) {
    norm_owned_rows(block, call, operands, rows);
  }

  UB_DEVICE static void poison(auto& block, const NormCall& call, Range rows, Place /*output*/) {
    poison_rows(block, call, rows);
  }
};

}  // namespace ub::detail
