#pragma once

#include <concepts>

#include "protocol/call.hpp"
#include "protocol/numeric/reduction.hpp"

namespace ub::detail {

inline constexpr int warp_threads = 32;

/// Who does which part of the protocol, for `Block::spread`.
namespace role {
inline constexpr int header = 0;   ///< Sends the header, and checks those of the peers.
inline constexpr int buffers = 1;  ///< Finds the peers' buffers.
inline constexpr int state = 2;    ///< Reads the communicator's state, and meets peers at barriers.
inline constexpr int sequence = 3;  ///< Draws the sequence number, and signals residency.
inline constexpr int count = 4;
}  // namespace role

/// What one `Block::spread` can take in role 0. Each later role has a warp's threads less.
inline constexpr int most_spread_tasks = 256;

/// What the threads of a block share.
struct BlockScratch {
  /// Where the present round starts in each rank's buffers, and whether they are staged.
  alignas(16) std::byte* buffers[slot::total][max_node_ranks];
  bool is_staged[slot::total][max_node_ranks];
  Vector state;  ///< `Board::error` and `Board::ended`, as the call began.
  /// What the block found in `Control::entry`, less its own call's part of `starting`.
  Word entry[entry::total];
  /// In two shots: this rank's input as the block found it on entry, and whether the header that
  /// peers got says to stage it. They differ if a registration came or went meanwhile.
  Word input_location;
  bool stages_input;
};

/// The ranks whose outputs get a result: `count` of them from `first` on, in a circle.
struct Targets {
  int first;
  int count;
};

namespace concepts {

/// A CUDA thread block, or some CPU threads. Each algorithm is written once against this, so that
/// the host backend runs the code that the GPU runs.
template <class B>
concept Block = requires(B& block, int number, std::byte* bytes, Range range, void (*task)(int),
                         const Reduction<F32>& reduction) {
  { block.index() } -> std::same_as<int>;  // In the grid.
  { block.thread() } -> std::same_as<int>;
  { block.threads() } -> std::same_as<int>;
  { block.scratch() } -> std::same_as<BlockScratch&>;
  // More memory for the block's threads to share, of any one type in a kernel.
  { block.template shared<Word>() } -> std::same_as<Word&>;

  // Barriers, which every thread must call. The second tells whether any thread passed true.
  block.sync();
  { block.any(true) } -> std::same_as<bool>;

  // `spread(role, count, task)` shares out `task(0)` to `task(count - 1)`, always in the same way.
  // On the GPU a role is a warp, so that different roles run side by side.
  block.spread(number, number, task);

  // The inner loops. `copy(to, from, size)` takes any memory. The other two go from the inputs in
  // the scratch to its outputs: `fan_out(source rank, range, mask of target ranks)` and `reduce`.
  block.copy(bytes, bytes, range.size());
  block.fan_out(number, range, 1U);
  block.reduce(reduction, range, Targets{});
};

}  // namespace concepts

/// `Block::spread` for any number of tasks.
template <class Block, class Task>
UB_DEVICE void spread_many(const Block& block, int count, Task task) {
  UB_NO_UNROLL
  for (int first = 0; first < count; first += most_spread_tasks)
    block.spread(0, least(count - first, int{most_spread_tasks}), [&](int i) { task(first + i); });
}

}  // namespace ub::detail
