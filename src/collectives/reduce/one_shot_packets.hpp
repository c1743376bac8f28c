#pragma once

// The one-shot all-reduce, by packets: each rank pushes its whole input to every peer, and reduces
// what it receives. It takes one exchange, and serves the smallest messages.

#include "collectives/reduce/parameters.hpp"
#include "protocol/packet_steps.hpp"

namespace ub::detail {

/// A thread takes `Depth` words in an iteration. `IsShort` says that no thread has a second one.
/// `ToRoot` makes it a reduce, in which only the root receives.
template <class V, int Depth, bool IsShort, class Block, bool ToRoot = false>
class OneShotSteps : public WordSteps<Block, ReduceCall> {
  using Base = WordSteps<Block, ReduceCall>;
  using Base::block_, Base::call_, Base::exchange_, Base::first_, Base::end_;
  using Batches = BatchingFor<V::most_ranks>;

 public:
  using Base::Base;

  [[nodiscard]] UB_DEVICE bool fills(int sender, std::uint32_t index) const {
    return receives() && sender != call_.team.rank && index < packets_in(call_.bytes);
  }

  UB_DEVICE void load() { read(first_, words_); }

  UB_DEVICE void send() {
    if (ToRoot && receives()) return;
    send(first_, words_);
    UB_NO_UNROLL
    for (std::uint32_t index = first_; !IsShort && (index += Depth * stride()) < end_;) {
      Word later[Depth]{};
      read(index, later);
      send(index, later);
    }
  }

  /// A thread reads back only what it has not yet overwritten, so input and output may be the same.
  UB_DEVICE void receive() {
    if (!receives()) return;
    UB_NO_UNROLL
    for (std::uint32_t index = first_;; read(index, words_)) {
      if (index < end_) {
        reduce_packets<Batches>(exchange_, reduction_of<V>(call_), {index, stride(), end_}, words_);
      }
      if (index == first_) exchange_.all_ok();  // Rule 3.
      if (!exchange_.ok()) return;
      for_each_word(index, [&](int d, std::uint32_t at) {
        write_word(call_.output(), call_.bytes, at, words_[d]);
      });
      index += Depth * stride();
      if (IsShort || index >= end_) return;
    }
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): the skeleton knows this type
  UB_DEVICE bool has_succeeded() { return IsShort ? exchange_.ok() : exchange_.all_ok(); }

  UB_DEVICE void poison() const {
    poison_range(block_, call_, call_.output(), call_.range_of_block(block_.index()));
  }

 private:
  [[nodiscard]] UB_DEVICE bool receives() const { return !ToRoot || call_.team.rank == call_.root; }
  [[nodiscard]] UB_DEVICE std::uint32_t stride() const { return block_.threads(); }

  template <class Task>
  UB_DEVICE void for_each_word(std::uint32_t index, Task task) const {
    UB_UNROLL
    for (int d = 0; d < Depth; ++d) {
      if (index + d * stride() < end_) task(d, index + d * stride());
    }
  }
  UB_DEVICE void read(std::uint32_t index, Word (&words)[Depth]) const {
    for_each_word(index, [&](int d, std::uint32_t at) {
      words[d] = read_word(call_.input(), call_.bytes, at);
    });
  }
  UB_DEVICE void send(std::uint32_t index, const Word (&words)[Depth]) const {
    for_each_word(index, [&](int d, std::uint32_t at) {
      ToRoot ? exchange_.send_to(call_.root, at, words[d])
             : send_to_all<Batches>(exchange_, at, words[d]);
    });
  }

  Word words_[Depth]{};
};

struct OneShotKernel : Reducing {
  static constexpr int cuda_threads = cuda_many_threads;

  template <class V, class Block>
  UB_DEVICE static void run(Block& block, const ReduceCall& call) {
    if (packets_in(call.plan.block_bytes) <= static_cast<std::uint32_t>(block.threads())) {
      return run_by_packets<OneShotSteps<V, 1, true, Block>>(block, call);
    }
    // More than 2 ranks take two steps before a thread has many words.
    constexpr int depth = BatchingFor<V::most_ranks>::batch <= 2 ? 4 : 1;
    run_by_packets<OneShotSteps<V, depth, false, Block>>(block, call);
  }
};

template <class V, class Block>
using ReduceToRootSteps = OneShotSteps<V, 1, false, Block, true>;
using ReduceToRootKernel = PacketKernel<ReducingByAnyOp<>, ReduceToRootSteps>;

}  // namespace ub::detail
