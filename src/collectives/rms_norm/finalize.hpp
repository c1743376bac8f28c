#pragma once

// MoE finalize: a kernel ahead of the fused call's own, which makes this rank's partial sums from
// its experts' rows. It waits for no peer.

#include "collectives/rms_norm/parameters.hpp"
#include "protocol/faults.hpp"
#include "protocol/numeric/fragments.hpp"

namespace ub::detail {

/// Its input is the shared expert's rows, if there are any, and its output the partial sums.
struct FinalizeCall : Call {
  const std::byte* expert_rows;
  const std::int32_t* row_indices;
  const float* weights;
  std::uint32_t expert_row_count;
  std::uint32_t top_k;
  std::uint32_t rows;
  std::uint32_t pitch;
};

struct FinalizeKernel {
  using Parameters = FinalizeCall;
  static constexpr int cuda_threads = cuda_wide_threads;

  static auto with_variant(const KernelKey& key, auto visit) {
    return with_local_variant(key, visit);
  }

  /// A worker takes a strip at a time. It reads before it writes, so the output may be the input.
  template <class V, class Block>
  UB_DEVICE static void run(Block& block, const FinalizeCall& call) {
    await_previous_kernel();
    const std::size_t strips = divide_up(call.pitch, strip_bytes);
    const std::size_t workers = block.threads() / worker_lanes;
    UB_NO_UNROLL
    for (std::size_t task = block.index() * workers + own_worker(block); task < call.rows * strips;
         task += call.plan.grid * workers) {
      const auto offset =
          static_cast<std::uint32_t>(task % strips) * strip_bytes + own_lane() * fragment_bytes;
      finalize<V>(call, task / strips, offset,
                  least(call.pitch - least(offset, call.pitch), fragment_bytes));
    }
  }

 private:
  /// The experts whose loads are in flight together.
  static constexpr std::uint32_t batch = is_cuda ? 8 : 1;

  template <class V>
  UB_DEVICE static void finalize(const FinalizeCall& call, std::size_t row, std::uint32_t offset,
                                 std::uint32_t bytes) {
    using Format = typename V::Format;
    const std::size_t at = row * call.pitch + offset;
    const Fragment shared =
        load_fragment<V::is_fast_path>(call.input(), at, call.input() != nullptr ? bytes : 0);
    Values<Format> totals{};
    UB_NO_UNROLL
    for (std::uint32_t first = 0; first < call.top_k; first += batch) {
      Fragment fragments[batch];
      float weights[batch];
      UB_UNROLL
      for (std::uint32_t i = 0; i < batch; ++i) {
        const std::size_t choice = row * call.top_k + first + i;
        const bool is_used =
            first + i < call.top_k && is_a_row(call, row, call.row_indices[choice]);
        const std::size_t index = is_used ? call.row_indices[choice] : 0;
        fragments[i] = load_fragment<V::is_fast_path>(call.expert_rows, index * call.pitch + offset,
                                                      is_used ? bytes : 0);
        weights[i] = is_used && call.weights != nullptr ? call.weights[choice] : 1;
      }
      UB_UNROLL
      for (std::uint32_t i = 0; i < batch; ++i) {
        const Values<Format> values = decode_fragment<Format>(fragments[i]);
        UB_UNROLL
        for (int j = 0; j < values.count; ++j) totals.at[j] += multiply(values.at[j], weights[i]);
      }
    }
    accumulate(totals, shared);
    store_raw<V::is_fast_path>(call.output(), at, bytes, encode_fragment(totals));
  }

  /// Any other index but -1 fails the communicator, so the kernel after this one poisons the
  /// outputs.
  UB_DEVICE static bool is_a_row(const FinalizeCall& call, std::size_t row, std::int32_t index) {
    if (bits_as<std::uint32_t>(index) < call.expert_row_count) return true;
    if (index == -1) return false;
    const Word details[field::signature]{row, static_cast<Word>(index), call.expert_row_count};
    give_up_over(call.team, load_relaxed(&call.team.own->entry[entry::counter]) >> sequence_shift,
                 ErrorCode::invalid_argument, call.team.rank, call.header, details);
    return false;
  }
};

}  // namespace ub::detail
