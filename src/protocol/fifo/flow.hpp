#pragma once

// The loop in which a block moves chunks through its FIFOs. It never waits for one end while
// another can move, so peers and directions advance on their own, even in a grid of one block.

#include <bit>

#include "protocol/block/block.hpp"
#include "protocol/block/copy_dealer.hpp"
#include "protocol/faults.hpp"
#include "protocol/fifo/fifo.hpp"

namespace ub::detail {

UB_DEVICE std::uint32_t count_bits(Word mask) {
#ifdef __CUDACC__
  return __popcll(mask);
#else
  return std::popcount(mask);
#endif
}

/// A view of the ends of a block.
struct FifoState {
  EndState* ends;

  [[nodiscard]] UB_DEVICE std::uint32_t unread(int end) const {
    const EndState& one = ends[end];
    const Word chunks = is_sending(end) ? one.count - one.seen_count : one.seen_count - one.count;
    return static_cast<std::uint32_t>(least<Word>(chunks, ring_slots));
  }
  /// For a sending end with so many chunks `left`. It is done once the last has been consumed: the
  /// receiver has then agreed, and reads neither the slots nor the caller's buffer any more.
  [[nodiscard]] UB_DEVICE Intent send(int end, Word left) const {
    return {static_cast<std::uint32_t>(least<Word>(left, ring_slots - unread(end))),
            left != 0 || unread(end) != 0};
  }

  [[nodiscard]] UB_DEVICE Word slot_of(int end, std::uint32_t chunk) const {
    return (ends[end].count + chunk) % ring_slots;
  }
  /// These two are of the end's chunks that it moves now, from 0 on.
  [[nodiscard]] UB_DEVICE ChunkHeader* header(int end, std::uint32_t chunk) const {
    return ends[end].header_at(slot_of(end, chunk));
  }
  [[nodiscard]] UB_DEVICE std::byte* data(int end, std::uint32_t chunk, std::size_t bytes) const {
    return reinterpret_cast<std::byte*>(header(end, chunk)) - round_up(bytes, sizeof(Vector));
  }
};

namespace concepts {

/// What a call sends through its FIFOs, and does with what comes. One thread runs each function
/// that takes an end, and all threads run the others.
template <class F>
concept Flow = requires(const F& flow, int end, std::uint32_t chunk, Note note,
                        Word (&signature)[field::signature]) {
  // It may look at the counts of all ends, and change its own end's progress.
  { flow.intend(end) } -> std::same_as<Intent>;
  // What both ends must agree on. The receiver compares it in every chunk, after the flow's
  // `reconcile(ours, theirs)` if it has one.
  flow.sign(end, signature);
  // For the sender: a chunk's note, and the bytes that it has in its slot.
  { flow.note_of(end, chunk) } -> std::same_as<Note>;
  { flow.bytes_of(end, chunk, note) } -> std::same_as<std::size_t>;
  // For the receiver. A note comes from another process, so it may hold anything.
  { flow.accepts(end, chunk, note) } -> std::same_as<bool>;

  flow.move();        // Writes or reads the data of all chunks that the intents name.
  flow.advance(end);  // Counts them in the end's progress.
};

}  // namespace concepts

/// One thread's part in a block's use of its FIFOs. Every thread must call every method.
template <concepts::Block Block>
class Fifos {
 public:
  /// Only after the kernel before has ended. `sequence` is the call's number, for errors. A kernel
  /// that is compiled for worlds of few ranks says so, and keeps its state in shared memory.
  UB_DEVICE Fifos(Block& block, const FifoCall& call, Word sequence, bool has_few_ends)
      : block_(block),
        call_(call),
        sequence_(sequence),
        has_few_ends_(has_few_ends),
        state_{has_few_ends || call.fifos.states == nullptr ? shared().ends
                                                            : call.fifos.states + first_end()} {
    for_each_end([&](int end) { static_cast<FifoEnd&>(state_.ends[end]) = stored_ends()[end]; });
    block.sync();
  }

  [[nodiscard]] UB_DEVICE FifoState state() const { return state_; }
  [[nodiscard]] UB_DEVICE Word sequence() const { return sequence_; }

  /// Each end always gets the same thread.
  template <class Task>
  UB_DEVICE void for_each_end(Task task) const {
    share_out(2 * call_.fifos.ranks, task);
  }

  /// Runs `task(end, chunk)` in this thread for every chunk that moves. Ranks and blocks start with
  /// different peers, to spread the load over the links.
  template <class Task>
  UB_DEVICE void for_all_chunks(Task task) const {
    constexpr int batch = 32;  // A worker's lanes look at so many ends at once.
    const int ends = 2 * call_.fifos.ranks;
    const int first = end_to(call_.team.rank + 1 + block_.index()) % ends;
    const auto end_at = [&](int step) { return first + step - (first + step < ends ? 0 : ends); };
    UB_NO_UNROLL
    for (int start = 0; start < ends; start += batch) {
      std::uint32_t moving = 0;
      UB_NO_UNROLL
      for (auto i = static_cast<int>(own_lane()); i < least(ends - start, batch); i += worker_lanes)
        moving |= (state_.ends[end_at(start + i)].intent.chunks != 0 ? 1U : 0U) << i;
      UB_NO_UNROLL
      for (moving = or_over_lanes(moving); moving != 0; moving &= moving - 1) {
        const int end = end_at(start + static_cast<int>(count_bits(~moving & (moving - 1))));
        UB_NO_UNROLL
        for (std::uint32_t chunk = 0; chunk < state_.ends[end].intent.chunks; ++chunk)
          task(end, chunk);
      }
    }
  }

  /// Moves chunks until no end is awaited. False if the communicator has failed.
  template <concepts::Flow Flow>
  [[nodiscard]] UB_DEVICE bool run(const Flow& flow) const {
    return run_while(flow, [] { return false; });
  }

  /// The same, and also for as long as `goes_on()`, which one thread asks. That has to be for the
  /// sake of another block, whose wait has a deadline.
  template <concepts::Flow Flow, class GoesOn>
  [[nodiscard]] UB_DEVICE bool run_while(const Flow& flow, GoesOn goes_on) const {
    UB_NO_UNROLL
    for (Outlook outlook{}; await_a_move(flow, goes_on, outlook);) {
      if (!outlook.can_move) return true;
      if (!exchange_headers(flow)) return false;
      flow.move();
      if (!publish(flow)) return false;
      if (!outlook.must_go_on) return true;
    }
    return false;
  }

  /// For the next kernel. `keep(end)` gives what remains of an end's progress.
  template <class Keep>
  UB_DEVICE void store(Keep keep) const {
    for_each_end([&](int end) {
      stored_ends()[end].count = state_.ends[end].count;
      stored_ends()[end].progress = keep(end);
    });
    block_.sync();
  }

 private:
  struct Outlook {
    bool can_move;
    bool must_go_on;
  };

  struct Shared {
    EndState ends[few_fifo_ends];
    alignas(WaitState) std::byte judgement[sizeof(WaitState)];
  };

  [[nodiscard]] UB_DEVICE Shared& shared() const { return block_.template shared<Shared>(); }
  [[nodiscard]] UB_DEVICE int first_end() const { return block_.index() * 2 * call_.fifos.ranks; }
  [[nodiscard]] UB_DEVICE FifoEnd* stored_ends() const { return call_.fifos.ends + first_end(); }

  /// At most a task for each slot of each end.
  template <class Task>
  UB_DEVICE void share_out(int count, Task task) const {
    static_assert(few_fifo_ends * ring_slots <= most_spread_tasks);
    has_few_ends_ ? block_.spread(0, count, task) : spread_many(block_, count, task);
  }

  UB_DEVICE void serve() const {
    if constexpr (requires(Block& block) { block.serve(); }) block_.serve();
  }

  /// The acquire, and the barrier after it, order the block's accesses to a slot behind those that
  /// the other end has counted.
  template <class Flow, class GoesOn>
  [[nodiscard]] UB_DEVICE Outlook look(const Flow& flow, GoesOn goes_on) const {
    for_each_end(
        [&](int end) { state_.ends[end].seen_count = load_acquire(state_.ends[end].other_count); });
    block_.sync();
    Outlook own{};
    block_.spread(role::state, 1, [&](int /*task*/) { own.must_go_on = goes_on(); });
    for_each_end([&](int end) {
      const Intent intent = state_.ends[end].intent = flow.intend(end);
      own = {own.can_move || intent.chunks != 0, own.must_go_on || intent.is_awaited};
    });
    return {block_.any(own.can_move), block_.any(own.must_go_on)};
  }

  /// The block waits as one, for any of its ends. One thread judges the wait for all.
  template <class Flow, class GoesOn>
  [[nodiscard]] UB_DEVICE bool await_a_move(const Flow& flow, GoesOn goes_on,
                                            Outlook& outlook) const {
    const auto is_stuck = [&] {
      outlook = look(flow, goes_on);
      return outlook.must_go_on && !outlook.can_move ? 1U : 0U;
    };
    const auto judge = [&](WaitState wait, unsigned /*is_stuck*/) {
      block_.spread(0, 1, [&](int /*task*/) {
        if (const RankSet ranks = awaited_ranks(); !ranks.is_empty()) {
          const Verdict verdict = verdict_on(call_.team, sequence_, wait, ranks, Awaited::chunks);
          wait = verdict.wait;
          if (wait.spins == 0) give_up_on(flow, verdict);
        } else {
          back_off(1'000'000);
          wait = {spins_per_check};
        }
        memcpy(shared().judgement, &wait, sizeof wait);
      });
      block_.sync();
      memcpy(static_cast<void*>(&wait), shared().judgement, sizeof wait);
      return wait;
    };
    return wait_for_ranks({spins_per_check}, is_stuck, judge, [&] {
      relax();
      serve();
    });
  }

  /// The error tells of the message that was awaited from the culprit, or else of that to it.
  template <class Flow>
  UB_DEVICE void give_up_on(const Flow& flow, const Verdict& verdict) const {
    const bool receives = state_.ends[end_from(verdict.culprit)].intent.is_awaited;
    Word signature[field::signature];
    flow.sign(receives ? end_from(verdict.culprit) : end_to(verdict.culprit), signature);
    give_up_over(call_.team, sequence_, verdict.code, verdict.culprit, signature, signature,
                 receives ? Awaited::chunks : Awaited::credit);
  }

  [[nodiscard]] UB_DEVICE RankSet awaited_ranks() const {
    RankSet others;
    bool awaits_itself = false;
    UB_NO_UNROLL
    for (int end = 0; end < 2 * call_.fifos.ranks; ++end) {
      if (!state_.ends[end].intent.is_awaited) continue;
      awaits_itself |= peer_at(end) == call_.team.rank;
      if (peer_at(end) != call_.team.rank) others.add(peer_at(end));
    }
    // A rank waits for itself only because it waits for another.
    return awaits_itself && others.is_empty() ? RankSet::of(call_.team.rank) : others;
  }

  /// Writes the header of each chunk that leaves, and checks that of each that has come. No data is
  /// read before all of them have passed.
  template <class Flow>
  [[nodiscard]] UB_DEVICE bool exchange_headers(const Flow& flow) const {
    bool has_failed = false;
    share_out(2 * call_.fifos.ranks * ring_slots, [&](unsigned task) {
      const auto end = static_cast<int>(task / ring_slots);
      const std::uint32_t chunk = task % ring_slots;
      if (chunk >= state_.ends[end].intent.chunks) return;
      Word signature[field::signature];
      flow.sign(end, signature);
      if (is_sending(end)) return write_header(flow, end, chunk, signature);
      has_failed = has_failed || !check_header(flow, end, chunk, signature);
    });
    return !block_.any(has_failed);
  }

  template <class Flow>
  UB_DEVICE void write_header(const Flow& flow, int end, std::uint32_t chunk,
                              const Word (&signature)[field::signature]) const {
    ChunkHeader& header = *state_.header(end, chunk);
    const Note note = state_.ends[end].notes[chunk] = flow.note_of(end, chunk);
    UB_UNROLL
    for (int i = 0; i < field::signature; ++i) header.signature[i] = signature[i];
    header.note = note;
    if (Word* sizes = state_.ends[end].sizes; sizes != nullptr) {
      sizes[state_.slot_of(end, chunk) * max_world_ranks] =
          round_up(flow.bytes_of(end, chunk, note), sizeof(Vector)) +
          offsetof(ChunkHeader, ports_flag);
    }
  }

  template <class Flow>
  [[nodiscard]] UB_DEVICE bool check_header(const Flow& flow, int end, std::uint32_t chunk,
                                            Word (&signature)[field::signature]) const {
    const ChunkHeader& header = *state_.header(end, chunk);
    Word theirs[field::signature];
    UB_UNROLL
    for (int i = 0; i < field::signature; ++i) theirs[i] = header.signature[i];
    if constexpr (requires { Flow::reconcile(signature, theirs); })
      Flow::reconcile(signature, theirs);
    bool differs = false;
    UB_UNROLL
    for (int i = 0; i < field::signature; ++i) differs |= theirs[i] != signature[i];
    const Note note = state_.ends[end].notes[chunk] = header.note;
    if (!differs && flow.accepts(end, chunk, note)) return true;
    give_up_over(call_.team, sequence_, differs ? ErrorCode::mismatch : ErrorCode::system,
                 peer_at(end), signature, theirs);
    return false;
  }

  /// The barrier orders the block's accesses to the slots before the fence.
  template <class Flow>
  [[nodiscard]] UB_DEVICE bool publish(const Flow& flow) const {
    block_.sync();
    bool has_failed = false;
    for_each_end([&](int end) {
      FifoEnd& fifo = state_.ends[end];
      const std::uint32_t chunks = state_.ends[end].intent.chunks;
      if (chunks == 0) return;
      fence_and_store(fifo.own_count, fifo.count += chunks);
      // Rule 6: a sender may have given up while this block read its buffer.
      if (load_relaxed(&call_.team.board_of(block_.index()).error) == 0) return flow.advance(end);
      give_up(call_, sequence_, known_fault, 0, Awaited::nothing);
      has_failed = true;
    });
    serve();
    return !block_.any(has_failed);
  }

  Block& block_;
  const FifoCall& call_;
  Word sequence_;
  bool has_few_ends_;
  FifoState state_;
};

}  // namespace ub::detail
