#pragma once

// The workspace: the memory in which a communicator's kernels meet those of its other ranks.

#include <cstddef>
#include <cstdint>

#include <userbuffers/error.hpp>

#include "base/arithmetic.hpp"
#include "base/limits.hpp"
#include "base/rank_set.hpp"
#include "memory/segment_table.hpp"

namespace ub::detail {

using Word = std::uint64_t;

/// A word of payload with its own flags, as in NCCL's low-latency (LL) protocol. Only aligned
/// 8-byte accesses are indivisible between GPUs, so each half travels with its own stamp, the low
/// bits of the call's sequence number.
struct alignas(16) Packet {
  Word low;
  Word high;
};

/// 16 bytes of data, the most that a thread loads or stores at once.
struct alignas(16) Vector {
  Word low;
  Word high;
};

/// A call's buffers that peers may reach, by their buffer slots. Every collective uses the first
/// `plain` ones, and a collective with more outputs names the others.
namespace slot {
inline constexpr int input = 0, output = 1, plain = 2, total = 5;
}  // namespace slot

/// The words of a call's header: a signature that ranks must agree on, then one for each slot.
namespace field {
enum : int { kind, count, tag, extra, digest };
inline constexpr int signature = digest + 1;
inline constexpr int total = signature + slot::total;
/// A collective with fewer slots may send its peers a *note* here, which they need not agree on.
inline constexpr int note = total - 1;
}  // namespace field

/// The room for one header.
inline constexpr int header_packets = 16;

/// The upper half of `field::digest` counts the calls that its rank has refused. The kernel fills
/// that in, since a graph's replay has to see refusals from after its capture.
inline constexpr int refusals_shift = 32;

/// A slot's word is a row of the SegmentTable and an offset, or `staged`.
inline constexpr int offset_bits = 48;
static_assert(max_bytes <= Word{1} << offset_bits);
inline constexpr Word staged = ~Word{0};

UB_HOST_DEVICE Word location_word(std::size_t row, std::size_t offset) {
  return Word{row} << offset_bits | offset;
}
UB_HOST_DEVICE bool is_in_heap(Word location) { return location >> offset_bits < max_segments; }

/// `results` are packets that their sender can make only after a wait of its own. `chunks` are
/// those of a FIFO, and `credit` says that its receiver has taken them.
enum class Awaited : Word { nothing, header, packets, results, barrier, chunks, credit };

/// Why a communicator failed. It is passed on unchanged, so that all ranks can tell the same story.
struct Fault {
  Word code;  ///< An ErrorCode.
  Word reporter;
  Word culprit;
  Word first_code;  ///< Of an abort that passes on another failure, whose culprit it then has.
  Word sequence;
  Awaited awaited;
  Word timeout_nanoseconds;
  Word reporters_signature[field::signature];
  /// Of an `invalid_argument`, it holds details that only the call's collective can read.
  Word culprits_signature[field::signature];
  Word reason[50];  ///< An abort's text.
};

/// The host's view of a communicator. Kernels touch it only while stuck or failing: one read of
/// host memory costs more than a whole call.
struct Mailbox {
  // Written by the host.
  Word gone[RankSet::word_count];  ///< The words of the set of ranks that have died or left.
  Word timeout_nanoseconds;
  /// The clock of time-outs. It stands still while the process is suspended.
  Word running_nanoseconds;
  Word traps;  ///< Unless 0, a CUDA kernel that gives up ends its context.
  Word has_request;
  Fault request;  ///< Give up, with this.

  // Written by a kernel.
  /// The words of the set of ranks that it has long waited for, each with the low bits of its
  /// call's number in the upper half. The host clears them.
  Word waiting[RankSet::word_count];
  Word has_report;
  Fault report;
  Word ran_asleep;  ///< A graph has replayed a call while its communicator was asleep.
};

/// The words of a Control that each block reads, or adds to, as it starts.
namespace entry {
/// Its upper 54 bits are the number of the next call.
inline constexpr int counter = 0;
/// 0 between calls, and while one starts a small multiple of its key.
inline constexpr int starting = 1;
/// The calls that this rank has refused, shifted by `refusals_shift`. The kernel that counts a
/// refusal has fenced and ended before the next call can start.
inline constexpr int refusals = 2;
inline constexpr int total = 3;
}  // namespace entry

/// What peers write for all of a rank's blocks to read.
struct Board {
  /// 0, or 1 + a rank whose entry in `faults` is complete, or one of these three. No kernel clears
  /// it.
  alignas(128) Word error;
  static constexpr Word see_request = ~Word{0};
  /// The communicator has no scratch memory, so a call ends at once, and waits for no peer.
  static constexpr Word asleep = see_request - 1;
  static constexpr Word alone = see_request - 2;  ///< The same, and that is no error.
  /// As they end, the blocks of a call's last kernel together add one step of `counter` to it. Only
  /// this rank writes it, and it is here to be loaded together with `error`.
  Word ended;

  alignas(128) Packet headers[2][max_node_ranks][header_packets];  ///< By parity and sender.
};

/// Loads of one line across PCIe take turns, at over a microsecond each. So under the mapping
/// `pinned`, up to so many blocks have a Board each.
inline constexpr int max_boards = 16;

/// The start of a rank's workspace. Peers write the Boards and all from `arrivals` on, and the
/// owner polls them. Nothing is ever read-modify-written across ranks.
struct Control : Board {
  Board further_boards[max_boards - 1];

  alignas(128) Word entry[entry::total];
  Word first_since_recovery;  ///< The number of that call. Earlier ones may have failed halfway.

  // Among this rank's own threads.
  alignas(128) Word claimed;  ///< One of them is telling everybody of the fault...
  Word published;             ///< ...and has finished.
  /// When one of them last read the mailbox, in a wait for this node's ranks and in one for any...
  Word last_polls[2];
  Word gone[RankSet::word_count];  ///< ...and what it found.
  Word timeout_nanoseconds;
  Word running_nanoseconds;
  Word barriers[max_grid];  ///< How many barriers each block has counted, over all calls.

  alignas(
      128) Word arrivals[max_grid][max_node_ranks];  ///< Each peer's count of barriers, by block.
  /// By parity, the latest call for which each peer's block has been resident.
  Word residency[2][max_grid][max_node_ranks];
  Fault faults[max_node_ranks];  ///< By sender, and written once.

  [[nodiscard]] UB_HOST_DEVICE Board& board(unsigned number) {
    return *reinterpret_cast<Board*>(reinterpret_cast<std::byte*>(this) + number * sizeof(Board));
  }
};

inline constexpr int sequence_shift = 10;
static_assert(max_grid < (1 << sequence_shift));
static_assert(field::total <= header_packets);
static_assert(NearRanks::word_count == 1, "a mask of a node's ranks has 32 bits");
static_assert(offsetof(Board, ended) == offsetof(Board, error) + sizeof(Word));  // One Vector.

/// A communicator's ranks on this node, by local index, as its kernels see them. Each workspace is
/// a Control, then the packets by parity and sender, then the staging area. A rank's blocks use its
/// own packets among themselves.
struct Team {
  int rank;
  int size;
  std::uint32_t last_board;  ///< 0, or `max_boards - 1`. It is a mask too.
  std::uint32_t stamp_mask;
  std::uint32_t packets_per_sender;  ///< A power of two.
  /// For the words that only this rank's threads change, which they do with atomic operations.
  Control* own;
  /// This rank's of the `controls`, for the words that peers write. It is `own`, but for the
  /// mapping `pinned`: that has the workspaces across PCIe, and `own` on the device. There
  /// `own->error` tells only of this rank's failure, which is all that a kernel needs to know on
  /// entry.
  Control* shared;
  Control* controls[max_node_ranks];
  /// This rank's packets of the first parity at each peer, in the order of `peer_of_step`.
  Packet* outboxes[max_node_ranks - 1];
  /// The same for each `nth_peer`'s packets here. Spare places repeat the last, which takes fewer
  /// registers than leaving them out. Both tables spare a kernel 10 instructions for each peer.
  const Packet* inboxes[max_node_ranks];
  std::size_t section_bytes;  ///< Of the staging area, for each rank.
  const SegmentTable* segments;
  Mailbox* mailbox;
  Word* manager_failed;
  /// 4 bits for each rank: its local index in the manager, by which the SegmentTable knows it.
  Word columns;

  static constexpr std::size_t packets_offset = round_up(sizeof(Control), std::size_t{4096});

  [[nodiscard]] UB_HOST_DEVICE unsigned all_ranks() const { return (1U << size) - 1; }
  [[nodiscard]] UB_HOST_DEVICE const SegmentTable::Entry& segment(Word row, int owner) const {
    static_assert(max_node_ranks <= 16);
    return segments->entries[row][columns >> 4 * owner & 15];
  }
  /// The one that a block of this rank reads.
  [[nodiscard]] UB_HOST_DEVICE Board& board_of(int block) const {
    return shared->board(block & last_board);
  }
  /// The peers in rank order, from 0 on.
  [[nodiscard]] UB_HOST_DEVICE int nth_peer(int number) const {
    return number + (number >= rank ? 1 : 0);
  }
  /// For steps below `size - 1`. Each rank starts with another, to spread the load over the links.
  [[nodiscard]] UB_HOST_DEVICE int peer_of_step(int step) const {
    return rank + 1 + step - (rank + 1 + step < size ? 0 : size);
  }
  [[nodiscard]] UB_HOST_DEVICE std::size_t staging_offset() const {
    return packets_offset + 2 * sizeof(Packet) * size * packets_per_sender;
  }
  UB_HOST_DEVICE static Packet* packets(Control* owner) {
    return reinterpret_cast<Packet*>(reinterpret_cast<std::byte*>(owner) + packets_offset);
  }
  [[nodiscard]] UB_HOST_DEVICE std::byte* staging(int owner) const {
    return reinterpret_cast<std::byte*>(controls[owner]) + staging_offset();
  }
  /// The part of a rank's staging area that is for another rank, or for itself. See
  /// protocol/staging.hpp.
  [[nodiscard]] UB_HOST_DEVICE std::byte* section(int owner, int other) const {
    return staging(owner) + other * section_bytes;
  }
};

}  // namespace ub::detail
