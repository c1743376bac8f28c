#include "manager/offers.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/fail.hpp"
#include "base/thread.hpp"

namespace ub::detail {
namespace {

using namespace std::chrono_literals;

/// A notice's topic is the allocation's token, and its first word one of these. An offer goes on
/// with the row and the size. It follows the allocation's descriptor, or else ends in its handle.
enum class Kind : std::uint64_t {
  offer_by_descriptor,
  offer_by_handle,
  mapped,
  refused,
  withdrawn
};
constexpr int handle_word = 3;

Notice notice_of(std::uint64_t token, Kind kind, std::uint64_t row = 0, std::uint64_t bytes = 0) {
  return {.topic = token,
          .words = {static_cast<std::uint64_t>(kind), row, bytes},
          .subject = Notice::Subject::offer};
}

/// Calls are right without the registration, so a stalled peer is not worth a time-out.
constexpr auto longest_wait = 2s;

}  // namespace

class Offers::Inbox final : public PeerLinks::Listener {
 public:
  void on_ranks_gone(const RankSet& ranks) override {
    const std::scoped_lock lock(mutex);
    const std::uint32_t mask = ranks.words[0];  // It has one node.
    if (std::exchange(gone, mask) != mask) changed.notify_all();
  }
  void on_notice(int rank, const Notice& notice) override {
    if (notice.subject != Notice::Subject::offer) return;
    const std::scoped_lock lock(mutex);
    const auto kind = static_cast<Kind>(notice.words[0]);
    if (kind != Kind::mapped && kind != Kind::refused) {
      requests.emplace_back(rank, notice);
    } else if (notice.topic == awaited_token) {
      answered |= 1U << rank;
      is_refused |= kind != Kind::mapped;
    }
    changed.notify_all();
  }
  void on_tick(std::chrono::nanoseconds /*passed*/) override {}

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::pair<int, Notice>> requests;
  bool is_closed = false;
  std::uint32_t gone = 0;
  // Of this rank's open offer.
  std::uint64_t awaited_token = 0;
  std::uint32_t answered = 0;
  bool is_refused = false;
};

Offers::Offers(PeerLinks& links, const Nodes& nodes, Driver driver, SegmentTable* table, Log log)
    : links_(links),
      nodes_(nodes),
      driver_(std::move(driver)),
      table_(table),
      log_(log),
      inbox_(std::make_shared<Inbox>()),
      thread_(start_thread([this] { serve(); })) {
  links_.add_listener(inbox_);
}

Offers::~Offers() {
  std::unique_lock lock(inbox_->mutex);
  inbox_->is_closed = true;
  inbox_->changed.notify_all();
  lock.unlock();
  thread_.join();
}

bool Offers::offer(const KnownAllocationPointer& known, By by) {
  if (known->is_mapped || known->is_offered) return known->is_mapped;
  Notice offer =
      notice_of(known->token, by == By::handle ? Kind::offer_by_handle : Kind::offer_by_descriptor,
                known->row, known->allocation.size);
  std::optional<FileDescriptor> descriptor;
  if (by == By::handle) {
    const IpcDriver::Handle handle = driver_.ipc->export_allocation(known->allocation);
    std::memcpy(&offer.words[handle_word], handle.data(), handle.size());
  } else {
    descriptor = driver_.ipc->export_virtual(known->allocation);
  }
  known->is_offered = true;
  try {
    return known->is_mapped = ask_peers(offer, descriptor);
  } catch (const Error&) {
    withdrawer()(known->token);
    unanswered_.push_back(known);
    throw;
  }
}

bool Offers::ask_peers(const Notice& offer, const std::optional<FileDescriptor>& descriptor) {
  Inbox& inbox = *inbox_;
  std::unique_lock lock(inbox.mutex);
  inbox.awaited_token = offer.topic;
  inbox.answered = 1U << nodes_.rank();
  inbox.is_refused = false;
  const std::uint32_t absent = inbox.answered | inbox.gone;
  lock.unlock();

  for (const int peer : nodes_.near()) {
    if ((absent >> peer & 1) != 0) continue;
    if (descriptor) links_.send_descriptor(peer, offer.topic, *descriptor);
    links_.sender()(peer, offer);
  }
  lock.lock();
  const auto have_all_answered = [&] {
    return (inbox.answered | inbox.gone) == (1U << nodes_.world_size()) - 1;
  };
  if (!inbox.changed.wait_for(lock, longest_wait, have_all_answered))
    fail(ErrorCode::timeout, "a peer has not mapped it within {} s", longest_wait.count());
  return !inbox.is_refused;
}

std::function<void(std::uint64_t)> Offers::withdrawer() const {
  return [announce = links_.announcer()](std::uint64_t token) {
    announce(notice_of(token, Kind::withdrawn));
  };
}

void Offers::serve() {
  Inbox& inbox = *inbox_;
  for (std::unique_lock lock(inbox.mutex);; lock.lock()) {
    inbox.changed.wait(lock, [&] { return inbox.is_closed || !inbox.requests.empty(); });
    if (inbox.is_closed) return;
    const auto [peer, notice] = inbox.requests.front();
    inbox.requests.pop_front();
    lock.unlock();
    if (static_cast<Kind>(notice.words[0]) == Kind::withdrawn) {
      mappings_.erase(notice.topic);
    } else {
      links_.sender()(peer,
                      notice_of(notice.topic, map(peer, notice) ? Kind::mapped : Kind::refused));
    }
  }
}

bool Offers::map(int peer, const Notice& offer) {
  try {
    MemoryPointer mapping = open(peer, offer);
    enter_mapping(driver_, table_, offer.words[1], nodes_.local_index_of(peer), *mapping,
                  offer.words[2]);
    mappings_[offer.topic] = std::move(mapping);
    return true;
  } catch (const Error& error) {
    log_.info(fmt::format("an allocation of rank {} stays unregistered: {}", peer, error.what()));
    return false;
  }
}

MemoryPointer Offers::open(int peer, const Notice& offer) {
  const std::uint64_t bytes = offer.words[2];
  if (static_cast<Kind>(offer.words[0]) == Kind::offer_by_descriptor)
    return driver_.ipc->import_virtual(links_.receive_descriptor(peer, offer.topic, 0ms), bytes);
  IpcDriver::Handle handle{};
  std::memcpy(handle.data(), &offer.words[handle_word], handle.size());
  return driver_.ipc->import_allocation(handle, bytes);
}

void enter_mapping(const Driver& driver, SegmentTable* table, std::uint64_t row, int local_index,
                   const Memory& mapping, std::size_t bytes) {
  if (row < max_segments || row >= SegmentTable::rows)
    fail(ErrorCode::system, "a peer offered row {} of the table of segments", row);
  const SegmentTable::Entry entry{reinterpret_cast<std::uintptr_t>(mapping.data()), bytes};
  driver.memory->write(&table->entries[row][local_index], std::as_bytes(std::span(&entry, 1)));
}

}  // namespace ub::detail
