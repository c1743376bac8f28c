#include "manager/share.hpp"

#include <thread>

#include "base/identity.hpp"
#include "base/limits.hpp"
#include "base/quantities.hpp"
#include "manager/manager_core.hpp"

namespace ub::detail {
namespace {

static_assert(Peers::max_ranks == max_node_ranks);

struct Offer {
  std::uint64_t id = 0;
  std::size_t segment = 0;
  std::size_t offset = 0;
  std::size_t size = 0;
};

Error describe(std::uint64_t fault, std::chrono::milliseconds timeout) {
  auto code = static_cast<ErrorCode>(fault & 0xffffffff);
  const auto rank = static_cast<int>(fault >> 32);
  std::string what = "gave up, since its manager has failed";
  if (code == ErrorCode::timeout) {
    what = "timed out (this rank waits " + format_duration(timeout) + ")";
  } else if (code == ErrorCode::peer_lost) {
    what = "has died or left";
  } else if (code == ErrorCode::invalid_argument) {
    what = fmt::format("has a grid of more than {} blocks", Peers::max_blocks);
  } else {
    code = ErrorCode::aborted;
  }
  return {code, fmt::format("at a shared region's barrier, rank {} {}", rank, what), rank};
}

}  // namespace

Share::Share(ManagerCore& manager, const void* pointer)
    : manager_(manager),
      roster_(manager.nodes()),
      heap_(manager.heap()),
      manager_failure_(manager.failure()),
      timeout_(manager.settings().timeout) {
  try {
    set_up(pointer);
  } catch (...) {
    if (region_.address != nullptr) unpin();
    throw;
  }
}

void Share::set_up(const void* pointer) {
  const auto offers = manager_.group().gather("sharing a region", [&] {
    manager_.check_usable();
    if (manager_.is_alone())
      fail(ErrorCode::invalid_state, "a newcomer can share a region only once it has joined");
    if (manager_.nodes().are_several()) {
      fail(ErrorCode::unsupported, "no pointer reaches another node, and the nodes are {}",
           manager_.nodes().describe());
    }
    if (manager_.is_pinned())
      fail(ErrorCode::unsupported, "under the mapping pinned, no pointer reaches a peer's heap");
    region_ = heap_->pin(pointer);
    const std::size_t skipped =
        static_cast<const std::byte*>(pointer) - static_cast<const std::byte*>(region_.address);
    return Offer{random_word(), static_cast<std::size_t>(region_.segment), region_.offset + skipped,
                 region_.size - skipped};
  });
  id_ = offers.front().id;
  flags_ = manager_.map_memory(manager_.group(), manager_.nodes(), sizeof(BarrierFlags));

  manager_.group().agree("clearing a shared region's flags", [&] {
    peers_.rank = manager_.rank();
    peers_.world_size = manager_.world_size();
    for (int peer = 0; peer < peers_.world_size; ++peer) {
      const Offer& offer = offers[peer];
      peers_.data[peer] = manager_.peer_address(peer, offer.segment, offer.offset, offer.size);
      peers_.size[peer] = offer.size;
      peers_.internal.flags[peer] = reinterpret_cast<BarrierFlags*>(flags_[peer]->data());
    }
    MemoryDriver& memory = *manager_.driver().memory;
    memory.fill(flags_[peers_.rank]->data(), 0, sizeof(BarrierFlags));
    mailbox_ = memory.create_mailbox();
    peers_.internal.mailbox = reinterpret_cast<BarrierMailbox*>(mailbox_->data());
    peers_.internal.manager_failed = manager_failure_->word();
    peers_.internal.mailbox->timeout_nanoseconds =
        std::chrono::nanoseconds(timeout_).count() + longest_tick_nanoseconds;
    if (heap_->device() >= 0) return;
    // In a forked child no peer comes and no clock runs, so its barriers fail at once.
    fork_hooks_.emplace(
        ForkHooks::Hooks{.in_child = [mailbox = peers_.internal.mailbox] { mailbox->stop = 1; }});
  });
}

ScratchOwner::Outline Share::outline() { return {.id = id_, .members = roster_.member_set()}; }

void Share::vacate(Whose whose) { manager_.wiring().vacate_scratch(roster_, flags_, whose); }

void Share::commit() { manager_.wiring().commit_scratch(*flags_[peers_.rank]); }

void Share::connect(Group& group, const Restart& restart) {
  manager_.wiring().remap_scratch(group, roster_.nodes(), flags_);
  group.agree("clearing a shared region's flags", [&] {
    manager_.driver().memory->fill(flags_[peers_.rank]->data(), 0, sizeof(BarrierFlags));
    if (!restart.is_recovery) return;
    BarrierMailbox& box = *peers_.internal.mailbox;
    for (std::uint64_t* word : {&box.gone, &box.stop, &box.report}) std::atomic_ref(*word).store(0);
    manager_.links().add_listener(shared_from_this());
  });
}

void Share::retire(int /*world_rank*/) {
  unpin();
  manager_.remove_overhead(overhead());
}

std::optional<Error> Share::failure() {
  const std::uint64_t fault = std::atomic_ref(peers_.internal.mailbox->report).load();
  if (fault == 0) return std::nullopt;
  Error error = describe(fault, timeout_);
  // Giving up for a manager's sake is an effect, and must not take the place of its cause.
  if (error.code() != ErrorCode::aborted) manager_failure_->note(error);
  return error;
}

void Share::check() {
  using namespace std::chrono_literals;
  const auto error = failure();
  if (!error) return manager_failure_->check();
  if (error->code() != ErrorCode::aborted) throw Error(*error);
  // An abort's reason comes over the sockets, perhaps a moment after a peer's kernel has told ours.
  for (int tries = 0; tries < 100 && !manager_failure_->is_noted(); ++tries) {
    std::this_thread::sleep_for(1ms);
  }
  throw manager_failure_->is_noted() ? manager_failure_->cause() : *error;
}

void Share::on_ranks_gone(const RankSet& ranks) {
  std::atomic_ref(peers_.internal.mailbox->gone).store(ranks.words[0]);  // It has one node.
}

void Share::on_tick(std::chrono::nanoseconds passed) {
  std::atomic_ref(peers_.internal.mailbox->running_nanoseconds) += passed.count();
  failure();
  if (manager_failure_->is_set()) std::atomic_ref(peers_.internal.mailbox->stop).store(1);
}

}  // namespace ub::detail
