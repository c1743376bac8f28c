#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "flags.hpp"
#include "platform.hpp"

namespace ub::bench {

/// What a call reads and writes.
struct Buffers {
  /// The pairs of a rotation lie a multiple of this many bytes apart.
  static constexpr std::size_t rotation_unit = 4096;

  std::byte* input = nullptr;
  std::byte* output = nullptr;  ///< Before a norm that is not fused, the all-reduce's.
  std::size_t capacity = 0;     ///< The bytes allocated for each of the two.
  bool in_place = false;

  // Only for the norm.
  std::byte* residual = nullptr;
  std::byte* residual_out = nullptr;
  std::byte* weight = nullptr;
  std::byte* normed = nullptr;  ///< Quantised, if there is a quantisation.
  std::byte* scales = nullptr;
  std::byte* global_scale = nullptr;

  // Only for `moe`. The first three have a row for each token of each rank.
  std::byte* received = nullptr;
  std::byte* expert_rows = nullptr;
  std::byte* received_ids = nullptr;
  std::byte* expert_ids = nullptr;
  std::byte* routing = nullptr;  ///< Only this library's implementation has it.

  std::vector<std::shared_ptr<void>> owners;

  /// Pair number `pair` of a rotation of messages of `bytes`.
  [[nodiscard]] Buffers rotated(std::size_t pair, std::size_t bytes) const;
  /// The one of `owners` that starts at `start`.
  [[nodiscard]] const std::shared_ptr<void>& owner_of(const void* start) const;
};

using Allocate = std::function<std::shared_ptr<void>(std::size_t bytes)>;

Allocate ordinary_memory(Platform& platform);

/// Out-of-place buffers that suit the whole run. Those that a peer's collective reads or writes
/// come from `for_message`, and so do the rest unless there is a `for_rest`.
Buffers allocate_buffers(const Flags& flags, const Allocate& for_message,
                         const Allocate& for_rest = {});

/// For the fused call.
RmsNormArguments norm_arguments(const Buffers& buffers, const Workload& work);

}  // namespace ub::bench
