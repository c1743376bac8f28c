#pragma once

// The Flow of plain bytes. Each end has a list of messages, and each block a share of every
// message. A receiver reads a message in its node's heaps straight from there. Any other goes in
// chunks.

#include "protocol/fifo/flow.hpp"
#include "protocol/rounds.hpp"
#include "protocol/unaligned.hpp"

namespace ub::detail {

struct Message {
  std::byte* data;
  std::size_t bytes;
  Word location;  ///< For a send, as in a call's header. `staged` for a rank of another node.
  Word id;        ///< Tells it from this rank's other sends and receives.
  Word poison;
  // The words of its signature.
  Word count;
  Word tag;
  std::uint32_t kind;
  std::uint32_t digest;
  Word later_refusals;  ///< The calls that its rank has refused since it was opened.
};

/// An end's part of a call's messages.
struct MessagesOfEnd {
  std::uint16_t first;
  std::uint16_t count;
  /// So many must have ended before the kernel does. The others only advance.
  std::uint16_t awaited;
};

struct MessageCall : FifoCall {
  bool buffers_sends;  ///< See CommunicatorOptions.
  Listed<MessagesOfEnd, few_fifo_ends> of_ends;
  Listed<Message, few_fifo_ends> messages;
};

/// A chunk's note has the message's location, and the chunk's number within the block's share. An
/// end moves the chunks of one message at a time.
template <class Block>
class MessageFlow {
 public:
  UB_DEVICE MessageFlow(Block& block, const MessageCall& call, const Fifos<Block>& fifos)
      : block_(block), call_(call), fifos_(fifos), state_(fifos.state()) {
    fifos.for_each_end([&](int end) { share(end).message = no_message; });
  }

  [[nodiscard]] UB_DEVICE std::uint32_t messages_of(int end) const {
    return call_.of_ends[end].count;
  }
  [[nodiscard]] UB_DEVICE Message message(int end, std::uint32_t index) const {
    return call_.messages[static_cast<int>(call_.of_ends[end].first + index)];
  }

  [[nodiscard]] UB_DEVICE Intent intend(int end) const {
    FifoEnd::Progress& progress = state_.ends[end].progress;
    UB_NO_UNROLL
    for (; progress.messages < messages_of(end); ++progress.messages, progress.chunks = 0) {
      if (share(end).message != progress.messages) begin_message(end);
      const Share& own = share(end);
      if (!is_sending(end)) {
        // Later messages may follow a buffered one. None follows one that is read in place.
        return {static_cast<std::uint32_t>(
                    least<Word>(state_.unread(end), own.staged_chunks - progress.chunks)),
                own.is_awaited};
      }
      // Rule 6 holds only while a kernel runs. So a peer may read only what this one waits for.
      if (progress.chunks == 0)
        progress.is_staged = !own.is_awaited || own.is_buffered || own.of.location == staged;
      const Word left = (progress.is_staged ? own.staged_chunks : 1) - progress.chunks;
      const Intent sending = state_.send(end, left);
      if (own.is_buffered ? left != 0 : sending.is_awaited) return {sending.chunks, own.is_awaited};
    }
    return {};
  }

  UB_DEVICE void sign(int end, Word (&signature)[field::signature]) const {
    const Message& message = share(end).of;
    signature[field::kind] = message.kind;
    signature[field::count] = message.count;
    signature[field::tag] = message.tag;
    signature[field::extra] = message.later_refusals;
    signature[field::digest] = message.digest | block_.scratch().entry[entry::refusals];
  }

  /// Two ranks may refuse a call at different points of a request's life. So they also agree if
  /// they had refused equally many calls when they opened it.
  UB_DEVICE static void reconcile(Word (&ours)[field::signature],
                                  Word (&theirs)[field::signature]) {
    const Word lead = (ours[field::extra] - theirs[field::extra]) << refusals_shift;
    if (theirs[field::digest] + lead == ours[field::digest]) theirs[field::digest] += lead;
    ours[field::extra] = theirs[field::extra] = 0;
  }

  [[nodiscard]] UB_DEVICE Note note_of(int end, std::uint32_t chunk) const {
    const FifoEnd::Progress& progress = state_.ends[end].progress;
    return {progress.is_staged ? staged : share(end).of.location, progress.chunks + chunk};
  }
  [[nodiscard]] UB_DEVICE std::size_t bytes_of(int end, std::uint32_t /*chunk*/, Note note) const {
    return note.first == staged ? range_of(end, note.second).size() : 0;
  }

  /// It also finds a message that is read in place. A rank reaches its own wherever they are.
  [[nodiscard]] UB_DEVICE bool accepts(int end, std::uint32_t chunk, Note note) const {
    if (note.second != state_.ends[end].progress.chunks + chunk) return false;
    if (note.first == staged) return true;
    if (chunk != 0) return false;
    if (peer_at(end) == call_.team.rank) {
      share(end).source = share(end_to(call_.team.rank)).of.data;
      return true;
    }
    if (peer_at(end) >= call_.team.size || !is_in_heap(note.first)) return false;
    const Vector segment = load_segment(call_.team, note.first >> offset_bits, peer_at(end));
    const Word offset = note.first & ((Word{1} << offset_bits) - 1);
    share(end).source = reinterpret_cast<std::byte*>(segment.low + offset);
    return offset + share(end).of.bytes <= segment.high;
  }

  UB_DEVICE void move() const {
    CopyDealer dealer(block_);
    fifos_.for_all_chunks([&](int end, std::uint32_t chunk) {
      const Note note = state_.ends[end].notes[chunk];
      const bool is_staged = note.first == staged;
      if (!is_staged && is_sending(end)) return;
      const Range range = is_staged ? range_of(end, note.second) : share(end).range;
      if (range.size() == 0) return;
      std::byte* own = share(end).of.data + range.begin;
      std::byte* other =
          is_staged ? state_.data(end, chunk, range.size()) : share(end).source + range.begin;
      dealer.copy(is_sending(end) ? other : own, is_sending(end) ? own : other, range.size());
    });
  }

  UB_DEVICE void advance(int end) const {
    FifoEnd::Progress& progress = state_.ends[end].progress;
    progress.chunks += state_.ends[end].intent.chunks;
    const bool is_staged = state_.ends[end].notes[0].first == staged;
    if (is_sending(end) || (is_staged && progress.chunks < share(end).staged_chunks)) return;
    ++progress.messages;
    progress.chunks = 0;
  }

  /// After a failure: marks the block's share of every receive that it has not finished.
  UB_DEVICE void poison() const {
    UB_NO_UNROLL
    for (int peer = 0; peer < call_.fifos.ranks; ++peer) {
      const int end = end_from(peer);
      UB_NO_UNROLL
      for (auto index = state_.ends[end].progress.messages; index < messages_of(end); ++index) {
        const Message lost = message(end, index);
        const Range range = part_of(lost);
        if (range.size() == 0) continue;
        fill_with_poison(lost.data + range.begin, range.size(), lost.poison, block_.thread(),
                         block_.threads());
      }
    }
  }

 private:
  /// The block's share of an end's present message. Each acquire empties a GPU's nearest cache, so
  /// this spares every step some trips to memory.
  struct Share {
    Message of;
    Range range;
    Word staged_chunks;
    std::byte* source;      ///< Of a receive that reads in place.
    std::uint32_t message;  ///< Its index in the end's list.
    bool is_awaited;
    bool is_buffered;
  };
  static constexpr std::uint32_t no_message = ~0U;

  [[nodiscard]] UB_DEVICE Share& share(int end) const {
    static_assert(sizeof(Share) <= sizeof state_.ends[end].for_flow);
    return *reinterpret_cast<Share*>(state_.ends[end].for_flow);
  }

  UB_DEVICE void begin_message(int end) const {
    const std::uint32_t index = state_.ends[end].progress.messages;
    const Message next = message(end, index);
    const Range range = part_of(next);
    share(end) = {next,
                  range,
                  range.size() <= chunk_bytes(end) ? 1 : divide_up(range.size(), chunk_bytes(end)),
                  nullptr,
                  index,
                  index < call_.of_ends[end].awaited,
                  call_.buffers_sends && peer_at(end) != call_.team.rank &&
                      range.size() <= ring_slots * chunk_bytes(end)};
  }

  /// The block's part of a message. It may be empty. The block then still sends a chunk, so that
  /// all blocks check every message.
  [[nodiscard]] UB_DEVICE Range part_of(const Message& message) const {
    const std::size_t strips = divide_up(message.bytes, std::size_t{strip_bytes} * call_.plan.grid);
    return Range{0, message.bytes}.nth(block_.index(), strips * strip_bytes);
  }
  /// Of a staged chunk of the present message.
  [[nodiscard]] UB_DEVICE Range range_of(int end, Word number) const {
    return share(end).range.nth(number, chunk_bytes(end));
  }
  [[nodiscard]] UB_DEVICE std::size_t chunk_bytes(int end) const {
    return state_.ends[end].slot_bytes - slot_overhead_bytes;
  }

  Block& block_;
  const MessageCall& call_;
  const Fifos<Block>& fifos_;
  FifoState state_;
};

}  // namespace ub::detail
