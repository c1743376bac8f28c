#pragma once

#include "protocol/block/block.hpp"
#include "protocol/call.hpp"
#include "protocol/faults.hpp"
#include "protocol/primitives.hpp"

namespace ub::detail {

namespace concepts {

/// An algorithm whose header has a note says so, since nvcc 13.0 does not find its `note(exchange)`
/// by a requires-expression.
template <class Steps>
concept HasNote = Steps::has_note;

}  // namespace concepts

/// Those of a grid add up to 0.
template <class Block>
UB_DEVICE Word block_weight(const Block& block, const Call& call) {
  return block.index() == 0 ? 1 - call.plan.grid : 1;
}

/// A block's part of a step of the sequence number.
template <class Block>
UB_DEVICE Word counter_increment(const Block& block, const Call& call) {
  return block_weight(block, call) + (block.index() == 0 ? 1 << sequence_shift : 0);
}

/// For each block of a call's last kernel, after a barrier that follows its last use of the
/// communicator's memory. It is relaxed, since only a call that starts after this one has ended may
/// count on it.
template <class Block>
UB_DEVICE void close_call(const Block& block, const Call& call) {
  block.spread(role::header, 1, [&](int /*task*/) {
    add_locally(&call.team.own->ended, counter_increment(block, call));
  });
}

/// For a call's second kernel: true in one thread of the block if the first has given up. The error
/// word would not do. A peer may have set that in a later call, and this rank's host need not know.
template <class Block>
UB_DEVICE bool has_first_kernel_failed(const Block& block, const Call& call) {
  bool has_failed = false;
  block.spread(role::state, 1,
               [&](int /*task*/) { has_failed = load_relaxed(&call.team.own->published) != 0; });
  return has_failed;
}

/// One thread's part in the protocol of one call, which is the same under every algorithm.
/// docs/protocol.md gives the rules that the comments here cite.
template <concepts::Block Block>
class Exchange {
 public:
  /// Draws the call's sequence number (rule 1). Everything else waits for that, so it takes one
  /// instruction for all three words.
  UB_DEVICE Exchange(Block& block, const Call& call) : block_(block), call_(call) {
    block.spread(role::sequence, entry::total, [&](int word) {
      // A call's blocks add up to exactly one step, and only with the last of them, so all read the
      // same number. A kernel that starts early does so after all of its predecessor's have read.
      const Word step = word == entry::counter ? counter_increment(block, call) : 0;
      const Word found =
          add_locally(&own().entry[word],
                      word == entry::starting ? block_weight(block, call) * call.key : step);
      // A call's blocks add up to 0 in `starting`, so anything but its key is another call's.
      const Word own_share = static_cast<std::int16_t>(found) * call.key;
      block.scratch().entry[word] = word == entry::starting ? found - own_share : found;
    });
  }

  /// Signals residency, and waits for the kernel before. Until then a thread may read only what no
  /// kernel writes. What it loads between this and `open` is in flight together with the
  /// communicator's state.
  UB_DEVICE void start() {
    signal_residency();
    await_previous_kernel();
    block_.spread(role::state, 1, [&](int /*task*/) {
      block_.scratch().state = load_vector(reinterpret_cast<const Vector*>(&own().error));
    });
  }

  UB_DEVICE void close() { close_call(block_, call_); }

  /// Sends the header (rule 2), unless an earlier call has failed (rule 7) or is still running.
  /// A barrier: every thread must call it, and all are `ok` alike afterwards.
  UB_DEVICE void open(int slots, const Word* note = nullptr) {
    block_.sync();
    const Vector state = block_.scratch().state;
    stamp_ = static_cast<std::uint32_t>(sequence()) & team().stamp_mask;
    first_inbox_ = parity() * team().size * team().packets_per_sender;
    const Word strangers = block_.scratch().entry[entry::starting];
    if ((state.low | strangers | ((state.high >> sequence_shift) ^ sequence())) != 0) [[unlikely]]
      return fail(state.low != 0 ? known_fault : overlap, team().rank, Awaited::nothing);

    // Rule 4 holds for the words and boards that few calls use: two calls in 32 send them all.
    const bool sends_all = (stamp_ & 30) == 0;
    const unsigned words = sends_all ? field::total : field::signature + slots;
    const int tasks = block_.index() == 0 ? team().size * header_packets : 0;
    block_.spread(role::header, tasks, [&](unsigned task) {
      const auto peer = static_cast<int>(task / header_packets);
      const unsigned word = task % header_packets;
      // This rank's other blocks learn from its own header where peers look for its input.
      const bool is_input = word == field::signature + slot::input;
      const bool is_note = note != nullptr && word == field::note;
      if ((peer == team().rank && !is_input) || (word >= words && !is_note)) return;
      Word value = slots != 0 && is_input ? block_.scratch().input_location : header_word(word);
      if (is_note) value = *note;
      const auto store_on = [&](Board& board) {
        store_packet(&board.headers[parity()][team().rank][word], pack(value, stamp_));
      };
      store_on(*team().controls[peer]);
      const auto last = least<unsigned>(team().last_board, sends_all ? ~0U : call_.plan.grid - 1);
      UB_NO_UNROLL
      for (unsigned board = 1; board <= last; ++board)
        store_on(team().controls[peer]->board(board));
    });
  }

  /// The same, with the note of an algorithm's `steps` if they have one.
  template <class Steps>
  UB_DEVICE void open_for(const Steps& steps, int slots) {
    if constexpr (concepts::HasNote<Steps>) {
      const Word note = steps.note(*this);
      open(slots, &note);
    } else {
      open(slots);
    }
  }

  /// The packet that this call re-stamps, unless it fills it anyway.
  [[nodiscard]] UB_DEVICE std::uint32_t idle_packet() const {
    return (stamp_ >> 1) & (team().packets_per_sender - 1);
  }

  /// Rule 4, once in every call that has opened. `fills(sender, packet)` is whether a rank writes
  /// one of this rank's packets in this call. No peer writes an unused packet of this parity before
  /// it has this rank's next header.
  template <class Fills>
  UB_DEVICE void restamp_idle_packets(Fills fills) {
    block_.spread(role::state, block_.index() == 0 && ok_ ? team().size : 0, [&](int sender) {
      const std::uint32_t idle = idle_packet();
      if (!fills(sender, idle)) store_packet(inbox(sender) + idle, pack(0, stamp_));
    });
  }

  /// Compares every peer's signature with this rank's. The block may write only to workspaces
  /// until `all_ok` has followed (rule 3).
  ///
  /// A small call ends when this does. So a peer's words are shared out, each with the digest
  /// beside it, which lets one warp serve 9 ranks with two loads.
  UB_DEVICE void check_signatures() {
    block_.spread(role::header, (team().size - 1) * field::digest, [&](int task) {
      const int peer = team().nth_peer(task / field::digest);
      const int word = task % field::digest;
      const Word compared = word == field::kind ? compared_kind_bits(is_silent(peer)) : ~Word{0};
      const Word own_word = call_.header[word];
      const Word own_digest = header_word(field::digest);
      const Packet* header = board().headers[parity()][peer];
      Word difference = 0;
      const bool has_come = await(Awaited::header, [&] {
        const Packet packet = load_packet(header + word);
        const Packet digest = load_packet(header + field::digest);
        difference =
            ((payload_of(packet) ^ own_word) & compared) | (payload_of(digest) ^ own_digest);
        return (staleness(packet, stamp_) | staleness(digest, stamp_)) == 0 ? 0U : 1U << peer;
      });
      if (!has_come || difference == 0) [[likely]]
        return;
      Word theirs[field::signature];  // The error tells of all of them.
      if (await_header(peer, field::kind, theirs)) fail(ErrorCode::mismatch, peer, Awaited::header);
    });
  }

  /// The same for a rank of another node.
  UB_DEVICE void check_far_signature(int local_index, int rank, const Word* theirs) {
    if (!differs(theirs, rank >= call_.first_silent_rank)) return;
    Word ours[field::signature];
    for (int i = 0; i < field::signature; ++i) ours[i] = header_word(i);
    give_up_over(team(), sequence(), ErrorCode::mismatch, local_index, ours, theirs,
                 Awaited::header);
    ok_ = false;
  }

  /// Whether a peer's signature differs from this rank's.
  [[nodiscard]] UB_DEVICE bool differs(const Word* theirs, bool is_peer_silent = false) const {
    bool found = ((theirs[0] ^ call_.header[0]) & compared_kind_bits(is_peer_silent)) != 0;
    UB_UNROLL
    for (int i = 1; i < field::signature; ++i) found |= theirs[i] != header_word(i);
    return found;
  }

  /// Waits for words of a peer's header, from `first` on.
  template <int Count>
  UB_DEVICE bool await_header(int peer, int first, Word (&words)[Count]) {
    const Packet* packets = &board().headers[parity()][peer][first];
    return await(Awaited::header, [&] {
      bool is_fresh = true;
      UB_UNROLL
      for (int i = 0; i < Count; ++i) {
        const Packet packet = load_packet(packets + i);
        is_fresh &= has_stamp(packet, stamp_);
        words[i] = payload_of(packet);
      }
      return is_fresh ? 0U : 1U << peer;
    });
  }

  /// The next kernel may start early only once every block of every peer is resident, or it could
  /// take the place of one. This waits for the block's counterparts to say so.
  UB_DEVICE void await_residency() {
    if (!call_.plan.signals_residency) return;
    for_each_peer(role::sequence, [&](int peer) {
      const Word wanted = own_residency();
      const Word* signal = residency_of(peer);
      await(Awaited::header,
            [&] { return has_reached(load_relaxed(signal), wanted) ? 0U : 1U << peer; });
    });
  }

  /// Call once before any barrier, early: it hides a load.
  UB_DEVICE void prepare_barriers() {
    for_each_peer(role::state, [&](int /*peer*/) {
      earlier_barriers_ = load_relaxed(&own().barriers[block_.index()]);
    });
  }

  /// Meets this block's counterpart on every rank. What each did before is visible to all after:
  /// the block's own barrier orders its threads before the release, and after the acquire.
  UB_DEVICE bool barrier() {
    next_barrier();
    arrive();
    return await_arrivals();
  }

  /// The parts of a barrier, which every thread must call. A call begins at its *opening barrier*.
  /// That one is counted even if no rank needs it, so a block may arrive before it knows.
  UB_DEVICE void next_barrier() { ++barriers_; }
  UB_DEVICE void arrive() {
    block_.sync();
    for_each_peer(role::state, [&](int peer) {
      fence_and_store(&team().controls[peer]->arrivals[block_.index()][team().rank],
                      all_barriers());
    });
  }
  UB_DEVICE bool await_arrivals() {
    for_each_peer(role::state, [&](int peer) {
      store_relaxed(&own().barriers[block_.index()], all_barriers());
      const Word* flag = &shared().arrivals[block_.index()][peer];
      await(Awaited::barrier,
            [&] { return has_reached(load_acquire(flag), all_barriers()) ? 0U : 1U << peer; });
      // Rule 6: a peer may have arrived and then given up, and its buffers have changed under us.
      // If the block has read such a change, the fence in `arrive` makes this load see the error.
      check_error();
    });
    return all_ok();
  }

  /// Whether this thread may go on.
  UB_DEVICE bool check_error() {
    if (ok_ && load_relaxed(&board().error) != 0) fail(known_fault, 0, Awaited::nothing);
    return ok_;
  }

  /// Moves the network's data, where the block does that itself.
  UB_DEVICE void serve() {
    if constexpr (requires(Block& block) { block.serve(); }) block_.serve();
  }

  /// A wait for ranks of this node. `missing` gives a bit for each that it still waits for.
  template <class Missing>
  UB_DEVICE bool await(Awaited awaited, Missing missing) {
    if constexpr (is_cuda) {
      return await_ranks(awaited, missing, [](unsigned mask) { return NearRanks{{mask}}; });
    } else {
      // A CPU thread waits for its peers in turn, so a late one would hide a dead one.
      return await_ranks(awaited, missing,
                         [&](unsigned mask) { return NearRanks{{mask | gone_without_header()}}; });
    }
  }
  /// A wait for a rank of another node, until `has_come()`.
  template <class HasCome>
  UB_DEVICE bool await_far(Awaited awaited, int local_index, HasCome has_come) {
    return await_ranks(
        awaited, [&] { return has_come() ? 0U : 1U; },
        [&](unsigned /*is_missing*/) { return RankSet::of(local_index); });
  }

  UB_DEVICE void fail(ErrorCode code, int culprit, Awaited awaited) {
    give_up(call_, sequence(), code, culprit, awaited);
    ok_ = false;
  }

  /// Of this thread.
  [[nodiscard]] UB_DEVICE bool ok() const { return ok_; }
  /// Of the block. A barrier: every thread must call it.
  UB_DEVICE bool all_ok() { return ok_ = !block_.any(!ok_); }

  template <class Task>
  UB_DEVICE void for_each_peer(int role, Task task) {
    block_.spread(role, team().size, [&](int peer) {
      if (peer != team().rank) task(peer);
    });
  }

  /// The places for packets from `peer` to this rank, and from this rank to `peer`.
  [[nodiscard]] UB_DEVICE Packet* inbox(int peer) const {
    return Team::packets(team().shared) + (first_inbox_ + peer * team().packets_per_sender);
  }
  [[nodiscard]] UB_DEVICE Packet* outbox(int peer) const {
    return Team::packets(team().controls[peer]) +
           (first_inbox_ + team().rank * team().packets_per_sender);
  }

  [[nodiscard]] UB_DEVICE const Packet* packet_from_nth_peer(int number,
                                                             std::uint32_t index) const {
    return team().inboxes[number] + (first_inbox_ + index);
  }
  [[nodiscard]] UB_DEVICE Packet* packet_to_peer_of_step(int step, std::uint32_t index) const {
    return team().outboxes[step] + (first_inbox_ + index);
  }
  UB_DEVICE void send(int step, std::uint32_t index, Word word) const {
    store_packet(packet_to_peer_of_step(step, index), pack(word, stamp_));
  }

  UB_DEVICE void send_to(int peer, std::uint32_t index, Word word) const {
    store_packet(outbox(peer) + index, pack(word, stamp_));
  }

  /// Of this rank's header, as peers get it. Only after `open`.
  [[nodiscard]] UB_DEVICE Word header_word(unsigned word) const {
    return call_.header[word] |
           (word == field::digest ? block_.scratch().entry[entry::refusals] : 0);
  }

  [[nodiscard]] UB_DEVICE Word sequence() const {
    return block_.scratch().entry[entry::counter] >> sequence_shift;
  }
  [[nodiscard]] UB_DEVICE std::uint32_t stamp() const { return stamp_; }
  [[nodiscard]] UB_DEVICE const Team& team() const { return call_.team; }

 private:
  /// Every wait of a collective. `ranks_in` turns what `missing` gives into a set.
  template <class Missing, class RanksIn>
  UB_DEVICE bool await_ranks(Awaited awaited, Missing missing, RanksIn ranks_in) {
    if (!ok_) return false;
    const auto judge = [&](WaitState state, unsigned mask) {
      return reconsider(call_, sequence(), state, ranks_in(mask), awaited);
    };
    return ok_ = wait_for_ranks({spins_per_check}, missing, judge, [&] {
             relax();
             serve();
           });
  }

  /// A bit for each peer that has died or left before this call, which therefore cannot end. What
  /// a rank wrote is visible once it is known to be gone.
  [[nodiscard]] UB_DEVICE unsigned gone_without_header() const {
    const Word gone = load_acquire(&own().gone[0]);
    unsigned found = 0;
    for (int peer = 0; peer < team().size; ++peer) {
      if ((gone >> peer & 1) == 0) continue;
      if (!has_stamp(load_packet(board().headers[parity()][peer]), stamp_)) found |= 1U << peer;
    }
    return found;
  }

  /// It says only that this block is resident, so it is relaxed and need not wait for the kernel
  /// before. That one's signal may still be on its way, and so has another place. Only CUDA
  /// starts kernels early, where a role is a warp.
  UB_DEVICE void signal_residency() {
    if (!call_.plan.signals_residency) return;
    sync_lanes();
    for_each_peer(role::sequence, [&](int peer) {
      store_relaxed(residency_at(*team().controls[peer]) + team().rank, own_residency());
    });
  }
  [[nodiscard]] UB_DEVICE Word* residency_at(Control& receiver) const {
    return receiver.residency[sequence() & 1][block_.index()];
  }
  [[nodiscard]] UB_DEVICE const Word* residency_of(int peer) const {
    return residency_at(shared()) + peer;
  }

  [[nodiscard]] UB_DEVICE bool is_silent(int local_index) const {
    return (call_.silent_ranks >> local_index & 1) != 0;
  }
  [[nodiscard]] UB_DEVICE Word compared_kind_bits(bool is_peer_silent) const {
    return ~(is_peer_silent || is_silent(team().rank) ? call_.silent_bits : 0);
  }
  UB_DEVICE static bool has_reached(Word count, Word wanted) {
    return static_cast<std::int64_t>(count - wanted) >= 0;
  }
  [[nodiscard]] UB_DEVICE Word own_residency() const { return sequence() << sequence_shift; }
  /// 64 bits, and alike on all ranks, so no stale flag is ever ahead (rule 5).
  [[nodiscard]] UB_DEVICE Word all_barriers() const { return earlier_barriers_ + barriers_; }
  /// Two buffers are enough: a peer cannot finish the next call without this rank's header for it.
  [[nodiscard]] UB_DEVICE unsigned parity() const { return stamp_ & 1; }
  [[nodiscard]] UB_DEVICE Control& own() const { return *team().own; }
  [[nodiscard]] UB_DEVICE Control& shared() const { return *team().shared; }
  [[nodiscard]] UB_DEVICE Board& board() const { return team().board_of(block_.index()); }

  Block& block_;
  const Call& call_;
  std::uint32_t stamp_ = 0;
  std::uint32_t first_inbox_ = 0;
  Word earlier_barriers_ = 0;
  std::uint32_t barriers_ = 1;  ///< Of this call, from the opening barrier on.
  bool ok_ = true;
};

}  // namespace ub::detail
