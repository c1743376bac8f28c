#pragma once

// A kernel is a struct that the host and CUDA backends both run. It has:
// - `Parameters`, which is or derives from Call
// - `cuda_threads`, of a block, or `cuda_threads_for(ranks)`, which is alike for all ranks of a
//   variant
// - `with_variant(key, visit)`, which calls `visit` with the Variant for a KernelKey
// - `forms`, if it looks at the key's `form`
// - `run<Variant>(block, parameters)`, one thread's part. Across nodes it also takes an Internode
// Most are a PacketKernel or a RoundsKernel.

#include "protocol/call.hpp"
#include "protocol/primitives.hpp"

namespace ub::detail {

/// Packets of a word, and the arithmetic of rows in two shots, want many threads. The other kernels
/// want twice the registers, for the loads in flight.
inline constexpr int cuda_many_threads = 512;
inline constexpr int cuda_wide_threads = 256;

/// Kernels are compiled so that a multiprocessor can hold this many blocks...
inline constexpr int cuda_blocks_per_multiprocessor = 2;
/// ...of which none needs more shared memory than this.
inline constexpr int cuda_shared_bytes = 38 << 10;

/// All that decides which variant of a kernel runs a call.
struct KernelKey {
  DataType type;
  ReduceOp op;
  int ranks;  ///< Of this node.
  bool is_aligned;
  int form;  ///< Whatever else a kernel wants to tell apart. It is below the kernel's `forms`.
};

/// What a kernel is compiled for. `IsFastPath` marks the case that is worth code of its own, such
/// as a sum among the ops, or aligned buffers.
template <class F, int MostRanks = max_node_ranks, bool IsFastPath = false>
struct Variant {
  using Format = F;
  static constexpr int most_ranks = MostRanks;
  static constexpr bool is_fast_path = IsFastPath;
};

/// The ladder of world sizes: calls `visit` with the variant for the least power of `Factor` that
/// holds `ranks`. Each rung unrolls the loops over ranks, and lengthens the build. The host gains
/// nothing by that, and has only the general variant.
template <class Format, int Factor, bool IsFastPath = false, int Rung = Factor>
auto with_most_ranks(int ranks, auto visit) {
  if constexpr (is_cuda && Rung < max_node_ranks) {
    if (ranks <= Rung) return visit(Variant<Format, Rung, IsFastPath>{});
    return with_most_ranks<Format, Factor, IsFastPath, Factor * Rung>(ranks, visit);
  } else {
    return visit(Variant<Format, max_node_ranks, (is_cuda && IsFastPath)>{});
  }
}

struct CudaKernel {
  const void* function;
  int threads;
};

class HostBlock;
class Port;
struct Internode;

/// The code of a kernel `K` on each backend. One `*_kernels.cpp` file defines it, by including
/// protocol/compile.hpp and naming `template struct Compiled<K>`.
template <class K>
struct Compiled {
  /// One thread's part. The last two are for a kernel across nodes, and `port` may be null.
  static void run_on_host(const HostBlock& block, const Call& call, const KernelKey& key,
                          const Internode* internode, Port* port);
  static CudaKernel find_for_cuda(const KernelKey& key);
};

}  // namespace ub::detail
