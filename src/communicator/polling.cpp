// Sends and receives that nobody waits for. Only the host backend can have them, since they read
// the state of the FIFOs between two kernels.

#include <algorithm>
#include <vector>

#include "collectives/checks.hpp"
#include "collectives/plain.hpp"
#include "communicator/communicator_core.hpp"
#include "protocol/wait_hook.hpp"

namespace ub::detail {
namespace {

void require_host(const CommunicatorCore& core) {
  if (core.manager().placement().backend == Backend::host) return;
  fail(ErrorCode::unsupported, "poll, probe and has_left are for the host backend");
}

int checked_local_index(const CommunicatorCore& core, int peer) {
  require_host(core);
  require(judge_rank("the peer", peer, core.nodes().world_size()));
  return core.nodes().local_index_of(peer);
}

bool is_gone(const CommunicatorCore& core, int local_index) {
  const Word word = load_acquire(&core.team().mailbox->gone[local_index / RankSet::word_bits]);
  return (word >> local_index % RankSet::word_bits & 1) != 0;
}

/// By block, and then by end.
std::span<const FifoEnd> ends_of(const FifoMemory& fifos) {
  return {fifos.for_transfers.ends, std::size_t{2} * fifos.blocks * fifos.for_transfers.ranks};
}

Word chunks_moved(const FifoMemory& fifos) {
  Word chunks = 0;
  for (const FifoEnd& end : ends_of(fifos)) chunks += end.count;
  return chunks;
}

/// Of the open messages of an end, those that all blocks have finished.
std::uint32_t messages_ended(const FifoMemory& fifos, int end) {
  const auto ends = ends_of(fifos);
  std::uint32_t messages = max_open_transfers;
  for (std::size_t at = end; at < ends.size(); at += ends.size() / fifos.blocks)
    messages = std::min(messages, ends[at].progress.messages);
  return messages;
}

}  // namespace

bool Transfers::poll() {
  require_host(core_);
  WaitHook::check_not_inside();
  const std::scoped_lock turn(wait_mutex_);
  core_.check_awake();
  const Entries entries = listed_in(0);
  if (entries.empty()) return false;
  const Word before = chunks_moved(core_.fifos());
  launch(entries, std::vector<std::uint16_t>(end_count()), 0, {});

  // A wait for these returns at once, or reports the rank that has left.
  std::vector<Ticket> due;
  std::vector<std::uint32_t> listed(end_count());
  for (const Entry& entry : entries) {
    if (listed[entry.end]++ < messages_ended(core_.fifos(), entry.end) ||
        is_gone(core_, peer_at(entry.end)) || core_.manager().is_alone())
      due.push_back({0, entry.message.id});
  }
  if (!due.empty()) wait_in_turn(due, 0, {});
  return !due.empty() || chunks_moved(core_.fifos()) != before;
}

std::optional<Envelope> Transfers::probe(int peer) {
  const int end = end_from(checked_local_index(core_, peer));
  WaitHook::check_not_inside();
  const std::scoped_lock turn(wait_mutex_);
  core_.check_awake();
  if (core_.manager().is_alone() || std::ranges::count(listed_in(0), end, &Entry::end) != 0)
    return std::nullopt;
  // Every block gets a chunk of every message, so the first block's will do. The acquire orders the
  // header behind the sender's count.
  const FifoEnd& fifo = ends_of(core_.fifos())[end];
  if (load_acquire(fifo.other_count) == fifo.count) return std::nullopt;
  const Signature signature = Signature::decode(fifo.header_at(fifo.count % ring_slots)->signature);
  return Envelope{signature.count, signature.type, signature.options};
}

bool Transfers::has_left(int peer) const {
  return is_gone(core_, checked_local_index(core_, peer));
}

}  // namespace ub::detail
