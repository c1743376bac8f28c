#include "transport/ucx/port.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

#include "base/cold_copy.hpp"
#include "base/format.hpp"
#include "base/stopwatch.hpp"

namespace ub::detail {
namespace {

using namespace std::chrono_literals;
using Word = std::uint64_t;

/// A network card sends from registered memory. Registering it here spares the calls that work, and
/// its errors. No peer gets a key.
std::shared_ptr<ucp_mem> register_memory(const UcxContext& context, const Memory& memory) {
  ucp_mem_map_params_t parameters{};
  parameters.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                          UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE | UCP_MEM_MAP_PARAM_FIELD_PROT;
  parameters.prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE;
  parameters.address = memory.data();
  parameters.length = memory.size();
  parameters.memory_type = UCS_MEMORY_TYPE_HOST;
  ucp_mem_h handle = nullptr;
  check_ucx(ucx().map(context.get(), &parameters, &handle), "registering memory");
  return {handle, [context](ucp_mem_h mapped) { ucx().unmap(context.get(), mapped); }};
}

/// In a world of up to so many ranks, no call waits for a connection.
constexpr int most_connected_early = 16;

}  // namespace

Word UcxPort::Queue::posted() const {
  return std::atomic_ref(doorbell().posted[link]).load(std::memory_order_acquire);
}

Word UcxPort::Queue::consumed() const {
  return std::atomic_ref(doorbell().consumed[link]).load(std::memory_order_acquire);
}

UcxPort::UcxPort(UcxContext context, const Nodes& nodes, PortMemory memory, Server server,
                 Stripe stripe)
    : server_(server),
      stripe_(stripe),
      rank_(static_cast<std::uint16_t>(nodes.rank())),
      context_(std::move(context)),
      memory_(std::move(memory)),
      registration_(register_memory(context_, *memory_.memory)),
      closed_(nodes.world_size()),
      worker_(context_, nodes) {
  for (const int rank : stripe.index == 0 ? nodes.far() : nodes.counterparts(rank_))
    peers_.push_back({rank, nodes.world_size() <= most_connected_early});
  for (const int rank : nodes.counterparts(rank_)) find_peer(rank)->is_contact = true;
  add_queues(Purpose::pipeline, nodes.counterparts(rank_));
  if (stripe.index == 0) add_queues(Purpose::fifos, nodes.far());
  worker_.listen([this](std::span<const std::byte> message) { receive(message); });
  transfers_.reserve(2 * std::size_t{ring_slots} * queues_.size() + peers_.size());
  if (stripe.index != 0) helper_.emplace([this] { return serve(); });
}

void UcxPort::add_queues(Purpose purpose, const std::vector<int>& ranks) {
  const Rings& own = memory_.of(purpose);
  const auto [first, step] = stripe_of(purpose);
  for (int channel = first; channel < own.channels; channel += step) own.doorbell(channel) = {};
  for (int link = 0; link < own.links; ++link) {
    Peer* peer = find_peer(ranks[link]);
    peer->first_queues[static_cast<std::size_t>(purpose)] = queues_.size();
    for (int channel = first; channel < own.channels; channel += step) {
      const Label label{Kind::credit, rank_, static_cast<std::uint16_t>(purpose),
                        static_cast<std::uint16_t>(channel)};
      queues_.push_back({&own, link, static_cast<std::size_t>(peer - peers_.data()), {label, 0}});
      for (Word slot = 0; slot < ring_slots; ++slot) queues_.back().flag_of(Rings::in, slot) = 0;
    }
  }
}

void UcxPort::connect(const std::vector<std::string>& addresses) {
  const std::scoped_lock lock(mutex_);
  for (Peer& peer : peers_) {
    if (peer.is_contact) {
      worker_.connect(peer.rank, addresses[peer.rank]);
    } else {
      peer.address = addresses[peer.rank];
    }
  }
}

bool UcxPort::can_send_to(Peer& peer) {
  if (!std::exchange(peer.is_contact, true))
    worker_.try_to_connect(peer.rank, std::exchange(peer.address, {}));
  return worker_.connection(peer.rank) != UCS_INPROGRESS;
}

UcxPort::Peer* UcxPort::find_peer(int rank) {
  const auto found = std::ranges::lower_bound(peers_, rank, {}, &Peer::rank);
  return found != peers_.end() && found->rank == rank ? &*found : nullptr;
}

RankSet UcxPort::contacts() {
  const std::scoped_lock lock(mutex_);
  work();
  RankSet ranks;
  for (const Peer& peer : peers_) {
    if (peer.is_contact) ranks.add(peer.rank);
  }
  return ranks;
}

std::optional<int> UcxPort::first_unready() {
  const std::scoped_lock lock(mutex_);
  worker_.progress();
  for (const Peer& peer : peers_) {
    if (!peer.is_contact) continue;
    const ucs_status_t status = worker_.connection(peer.rank);
    if (status == UCS_INPROGRESS) return peer.rank;
    check_ucx(status, fmt::format("reaching rank {}", peer.rank));
  }
  return std::nullopt;
}

// The active message is the label, the contents and the flag, which lie in that order in the slot.
void UcxPort::send_data(Queue& queue) {
  const Word number = queue.sent++;
  Peer& peer = peers_[queue.peer];
  if (peer.announced) return;  // The peer has closed, and its memory may be gone.
  Label label = queue.credit.label;
  label.kind = Kind::data;
  std::byte* end = queue.end_of(Rings::out, number);
  std::byte* start = end - queue.doorbell().sizes[number % ring_slots][queue.link] - sizeof label;
  std::memcpy(start, &label, sizeof label);
  queue.flag_of(Rings::out, number) = number + 1;
  ++peer.sent;
  transfers_.push_back(worker_.send(peer.rank, {start, end + sizeof(Word)}));
}

bool UcxPort::send_credit(Queue& queue) {
  const Word consumed = queue.consumed();
  if (consumed == queue.credit.number || !queue.credit_request.has_ended()) return false;
  queue.credit.number = consumed;
  Peer& peer = peers_[queue.peer];
  if (peer.announced) return true;
  ++peer.sent;
  queue.credit_request = worker_.send(peer.rank, std::as_bytes(std::span(&queue.credit, 1)));
  return true;
}

void UcxPort::send_control(Peer& peer, Kind kind) {
  if (peer.control || !can_send_to(peer)) return;
  peer.control = {{kind, rank_, 0, 0}, peer.sent};
  transfers_.push_back(worker_.send(peer.rank, std::as_bytes(std::span(&*peer.control, 1))));
}

void UcxPort::receive(std::span<const std::byte> message) {
  Label label{};
  Word last = 0;
  if (message.size() < sizeof label + sizeof last) return;
  std::memcpy(&label, message.data(), sizeof label);
  std::memcpy(&last, message.last(sizeof last).data(), sizeof last);
  Peer* peer = find_peer(label.sender);
  if (peer == nullptr || label.purpose >= purposes) return;
  if (label.kind == Kind::closing) peer->announced = last;
  if (label.kind == Kind::receipt) peer->has_receipt = true;
  if (label.kind != Kind::data && label.kind != Kind::credit) return;

  const Rings& own = memory_.rings[label.purpose];
  const auto first = peer->first_queues[label.purpose];
  const Stripe stripe = stripe_of(static_cast<Purpose>(label.purpose));
  if (!first || std::cmp_greater_equal(label.channel, own.channels) ||
      label.channel % stripe.count != stripe.index || message.size() > own.slot_bytes)
    return;
  const Queue& queue = queues_[*first + label.channel / stripe.count];
  ++peer->arrived;
  if (label.kind == Kind::data) {
    return deliver(queue, last - 1,
                   message.subspan(sizeof label, message.size() - sizeof label - sizeof last));
  }
  // Credits can overtake each other too.
  const std::atomic_ref credited(queue.doorbell().credited[queue.link]);
  credited.store(std::max(last, credited.load(std::memory_order_relaxed)),
                 std::memory_order_release);
}

// Active messages can overtake each other, so one counts only once those before it have come. This
// thread has copied every message that it counts, or holds the lock after the thread that did.
void UcxPort::deliver(const Queue& queue, Word number, std::span<const std::byte> contents) {
  copy_cold(queue.end_of(Rings::in, number) - contents.size(), contents.data(), contents.size());
  queue.flag_of(Rings::in, number) = number + 1;
  const std::atomic_ref received(queue.doorbell().received[queue.link]);
  Word count = received.load(std::memory_order_relaxed);
  while (queue.flag_of(Rings::in, count) == count + 1) ++count;
  received.store(count, std::memory_order_release);
}

bool UcxPort::work() {
  bool is_busy = false;
  for (Queue& queue : queues_) {
    if (!queue.has_news() || !can_send_to(peers_[queue.peer])) continue;
    for (const Word posted = queue.posted(); queue.sent < posted; is_busy = true) send_data(queue);
    is_busy |= send_credit(queue);
  }
  is_busy |= worker_.progress();
  for (Peer& peer : peers_) {
    if (peer.announced != peer.arrived) continue;
    send_control(peer, Kind::receipt);
    closed_[peer.rank] = true;
  }
  // The kernels' waits tell of a message that was lost.
  std::erase_if(transfers_, [](const UcxRequest& transfer) { return transfer.has_ended(); });
  return is_busy;
}

bool UcxPort::has_unsent() const {
  return !transfers_.empty() || std::ranges::any_of(queues_, [](const Queue& queue) {
    return queue.has_news() || !queue.credit_request.has_ended();
  });
}

// NOLINTBEGIN(bugprone-exception-escape): there is room for every transfer, and UCX has been loaded
bool UcxPort::serve() noexcept {
  was_served_.store(true, std::memory_order_relaxed);
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock && work();
}

void UcxPort::drain() noexcept {
  Stopwatch stopwatch;
  const std::scoped_lock lock(mutex_);
  // The process may end next, and what waits for its connection has not even reached UCX.
  const auto is_connecting = [this](const Queue& queue) {
    return queue.has_news() && !can_send_to(peers_[queue.peer]);
  };
  while (std::ranges::any_of(queues_, is_connecting) && stopwatch.elapsed() < 2s) {
    if (!work())
      std::this_thread::sleep_for(
          std::min<std::chrono::nanoseconds>(stopwatch.elapsed() / 16, 4ms));
  }
  for (const auto end = stopwatch.elapsed() + 20ms; has_unsent() && stopwatch.elapsed() < end;) {
    if (!work()) std::this_thread::yield();
  }
}

// With no peers and no queues, nothing is left that could send, receive or wait.
void UcxPort::stop() noexcept {
  const std::scoped_lock lock(mutex_);
  const std::vector<Peer> peers = std::exchange(peers_, {});  // UCX may be sending from these.
  worker_.disconnect();
  transfers_.clear();
  queues_.clear();
}
// NOLINTEND(bugprone-exception-escape)

bool UcxPort::tend() {
  if (was_served_.exchange(false, std::memory_order_relaxed)) return false;
  if (helper_ && helper_->is_serving()) return false;
  const std::unique_lock lock(mutex_, std::try_to_lock);
  const bool is_busy = lock && work();
  if (is_busy && helper_) helper_->rouse();
  return is_busy;
}

void UcxPort::catch_up() {
  const std::scoped_lock lock(mutex_);
  for (int turn = 0; turn < 1024 && work();) ++turn;
}

// The peers hear next that this rank has left, through another worker. Only a receipt keeps that
// news from overtaking the last messages, since a flush does not wait for their arrival.
bool UcxPort::finish() {
  helper_.reset();  // The process may be exiting.
  const std::scoped_lock lock(mutex_);
  work();
  // A closing counts all that this port sends, so it waits for what has yet to leave.
  RankSet due;
  for (const Queue& queue : queues_) {
    if (queue.has_news()) due.add(peers_[queue.peer].rank);
  }
  for (Peer& peer : peers_) {
    if (peer.is_contact && !due.has(peer.rank)) send_control(peer, Kind::closing);
  }
  const bool is_settled = std::ranges::all_of(peers_, [this](const Peer& peer) {
    return !peer.is_contact || peer.has_receipt || peer.announced ||
           worker_.status(peer.rank) != UCS_OK;
  });
  return is_settled && !has_unsent() && worker_.flush_for_good();
}

}  // namespace ub::detail
