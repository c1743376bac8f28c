#include "buffers.hpp"

#include <algorithm>

#include "base/arithmetic.hpp"
#include "norm_reference.hpp"

namespace ub::bench {
namespace {

std::size_t stride_of(std::size_t bytes) { return detail::round_up(bytes, Buffers::rotation_unit); }

}  // namespace

Buffers Buffers::rotated(std::size_t pair, std::size_t bytes) const {
  Buffers buffers = *this;
  buffers.input += pair * stride_of(bytes);
  buffers.output += pair * stride_of(bytes);
  return buffers;
}

const std::shared_ptr<void>& Buffers::owner_of(const void* start) const {
  return *std::ranges::find_if(owners, [&](const auto& owner) { return owner.get() == start; });
}

Allocate ordinary_memory(Platform& platform) {
  return [&platform](std::size_t bytes) { return platform.allocate(bytes); };
}

Buffers allocate_buffers(const Flags& flags, const Allocate& for_message,
                         const Allocate& for_rest) {
  Buffers buffers;
  const auto take = [&](const Allocate& allocate, std::size_t bytes) {
    // Room for the element that stands in for a barrier, and an address for an empty message.
    buffers.owners.push_back(allocate(std::max(bytes, sizeof(float))));
    return static_cast<std::byte*>(buffers.owners.back().get());
  };
  const std::size_t bytes = flags.sizes.back();
  buffers.capacity = (flags.rotation - 1) * stride_of(bytes) + bytes;
  buffers.input = take(for_message, buffers.capacity);
  buffers.output = take(for_message, buffers.capacity);
  const Allocate& allocate = for_rest ? for_rest : for_message;
  const std::size_t most_rows = flags.most_rows();
  if (is_moe(flags.operation)) {
    const std::size_t id_bytes = size_in_bytes(DataType::i32, most_rows * flags.moe.top_k);
    buffers.received = take(for_message, flags.world_size * bytes);
    buffers.expert_rows = take(for_message, flags.world_size * bytes);
    buffers.received_ids = take(allocate, flags.world_size * id_bytes);
    buffers.expert_ids = take(allocate, id_bytes);
  }
  if (!flags.is_norm()) return buffers;

  buffers.residual = take(allocate, bytes);
  buffers.residual_out = take(allocate, bytes);
  buffers.weight = take(allocate, size_in_bytes(DataType::f32, flags.norm.hidden));
  buffers.normed = take(allocate, bytes);
  buffers.scales = take(allocate, ScaleGrid(flags.norm, most_rows).bytes());
  buffers.global_scale = take(allocate, sizeof(float));
  return buffers;
}

RmsNormArguments norm_arguments(const Buffers& buffers, const Workload& work) {
  const Quantization quantization = work.norm.quantization;
  const bool quantizes = quantization != Quantization::none;
  const bool has_global_scale =
      quantization == Quantization::fp8_static || quantization == Quantization::nvfp4;
  return {.rows = work.rows(),
          .hidden = work.norm.hidden,
          .type = work.type,
          .input = buffers.input,
          .residual = buffers.residual,
          .residual_out = buffers.residual_out,
          .sharded_residual = work.norm.sharded_residual,
          .weight = buffers.weight,
          .epsilon = NormReference::epsilon,
          .output = quantizes ? nullptr : buffers.normed,
          .quantization = quantization,
          .quantized = quantizes ? buffers.normed : nullptr,
          .global_scale =
              has_global_scale ? reinterpret_cast<const float*>(buffers.global_scale) : nullptr,
          .scales = work.norm.group_size() > 0 ? buffers.scales : nullptr,
          .scale_layout = work.norm.scale_layout};
}

}  // namespace ub::bench
