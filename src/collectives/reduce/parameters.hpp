#pragma once

#include "collectives/traits.hpp"
#include "protocol/block/block.hpp"
#include "protocol/kernel.hpp"

namespace ub::detail {

struct ReduceCall : Call {
  /// Each rank gets only its own part of the sum, of `bytes`.
  bool scatters;
  Targets targets;  ///< In two shots: who gets what this rank reduces.
};

inline void set_own_sizes(ReduceCall& call, const Traits& traits, const Partition& /*partition*/,
                          int rank, int ranks) {
  call.scatters = traits.has_parts();
  // Each rank starts with its own output, to spread the stores over the links.
  call.targets = {rank, call.scatters ? 1 : ranks};
}

/// For a reduce-scatter whose parts differ.
struct UnevenReduceCall : Call {
  std::size_t part_starts[max_node_ranks + 1];  ///< And where the last one ends.
};

inline void set_own_sizes(UnevenReduceCall& call, const Traits& /*traits*/,
                          const Partition& partition, int /*rank*/, int ranks) {
  for (int rank = 0; rank < least(ranks, max_node_ranks); ++rank)
    call.part_starts[rank + 1] = partition.part_of(rank).end;
}

/// Formats that are seldom reduced have one variant of each kernel, to keep the build short.
template <class F>
inline constexpr bool is_rare =
    sizeof(typename F::Bits) == 1 || std::is_unsigned_v<typename F::Number>;

/// What the kernels of this family have in common.
struct Reducing {
  using Parameters = ReduceCall;

  /// The fast path is that of a sum. To keep the build short, the other ops share their kernels,
  /// for fewer world sizes.
  static auto with_variant(const KernelKey& key, auto visit) {
    return with_format(key.type, [&]<class F>(F /*format*/) {
      if constexpr (!is_rare<F>) {
        if (key.op == ReduceOp::sum) return with_most_ranks<F, 2, true>(key.ranks, visit);
      }
      return with_most_ranks<F, (is_rare<F> ? max_node_ranks : 4)>(key.ranks, visit);
    });
  }
};

/// The same without the fast path, for a kernel that is not worth the longer build.
template <class P = ReduceCall>
struct ReducingByAnyOp {
  using Parameters = P;

  static auto with_variant(const KernelKey& key, auto visit) {
    return with_format(key.type, [&]<class F>(F /*format*/) {
      return with_most_ranks<F, (is_rare<F> ? max_node_ranks : 4)>(key.ranks, visit);
    });
  }
};

template <class V>
UB_DEVICE Reduction<typename V::Format> reduction_of(const Call& call) {
  if constexpr (V::is_fast_path) return {{}, ReduceOp::sum, call.team.size};
  return Reduction<typename V::Format>::of(call, call.team.size);
}

}  // namespace ub::detail
