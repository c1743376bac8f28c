#include "network/ucx/port.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

#include "base/cold_copy.hpp"
#include "base/fail.hpp"

namespace ub::detail {
namespace {

using Word = std::uint64_t;

/// The start of an offer. The worker's address follows, and then the key.
struct OfferHead {
  std::uint64_t base;
  std::uint64_t address_size;
};

/// Over TCP, what comes before a message and its flag: the receiver's ring.
struct Label {
  std::uint32_t channel;
  std::uint32_t link;
};

std::atomic_ref<Word> word_at(std::byte* address) {
  return std::atomic_ref(*reinterpret_cast<Word*>(address));
}

std::shared_ptr<ucp_mem> register_memory(const UcxContext& context, const Memory& memory) {
  ucp_mem_map_params_t parameters{};
  parameters.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                          UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  parameters.address = memory.data();
  parameters.length = memory.size();
  parameters.memory_type = UCS_MEMORY_TYPE_HOST;
  ucp_mem_h handle = nullptr;
  check_ucx(ucx().map(context.get(), &parameters, &handle), "registering memory");
  return {handle, [context](ucp_mem_h mapped) { ucx().unmap(context.get(), mapped); }};
}

void clear(const Rings& rings) {
  for (int channel = 0; channel < rings.channels; ++channel) {
    rings.doorbell(channel) = {};
    for (int link = 0; link < rings.links; ++link) {
      for (Word slot = 0; slot < ring_slots; ++slot) {
        word_at(rings.end_of(Rings::in, channel, link, slot)) = 0;
      }
    }
  }
}

}  // namespace

UcxPort::UcxPort(UcxContext context, const Nodes& nodes, MemoryDriver& driver, int channels,
                 Server server)
    : server_(server),
      context_(std::move(context)),
      rings_{nullptr, channels, static_cast<int>(nodes.counterparts(nodes.rank()).size())},
      memory_(driver.create_pinned(rings_.size())),
      registration_(register_memory(context_, *memory_)),
      worker_(context_),
      sent_(channels) {
  rings_.base = memory_->data();
  clear(rings_);
  worker_.listen([this](std::span<const std::byte> message) { receive(message); });
  transfers_.reserve(std::size_t{ring_slots} * channels * rings_.links);
}

std::string UcxPort::offer() const {
  const std::string address = worker_.address();
  const OfferHead head{reinterpret_cast<std::uintptr_t>(rings_.base), address.size()};
  void* key = nullptr;
  std::size_t key_size = 0;
  check_ucx(ucx().pack_key(context_.get(), registration_.get(), &key, &key_size), "packing a key");
  const std::unique_ptr<void, void (*)(void*)> owner(key, ucx().release_packed_key);
  return std::string(reinterpret_cast<const char*>(&head), sizeof head) + address +
         std::string(static_cast<const char*>(key), key_size);
}

void UcxPort::connect(const std::vector<std::string>& offers, const Nodes& nodes) {
  const std::scoped_lock lock(mutex_);
  for (const int peer : nodes.counterparts(nodes.rank())) {
    OfferHead head{};
    offers[peer].copy(reinterpret_cast<char*>(&head), sizeof head);
    if (offers[peer].size() < sizeof head ||
        head.address_size >= offers[peer].size() - sizeof head) {
      fail(ErrorCode::system, "rank {}'s address is longer than what it sent", peer);
    }
    worker_.connect(peer, offers[peer].substr(sizeof head, head.address_size));
    const std::string packed = offers[peer].substr(sizeof head + head.address_size);
    ucp_rkey_h key = nullptr;
    check_ucx(ucx().unpack_key(worker_.endpoint(peer), packed.data(), &key),
              fmt::format("unpacking rank {}'s key", peer));
    const std::vector<int> theirs = nodes.counterparts(peer);
    links_.push_back({peer,
                      {key, ucx().destroy_key},
                      {reinterpret_cast<std::byte*>(head.base), rings_.channels,
                       static_cast<int>(theirs.size())},
                      static_cast<int>(std::ranges::find(theirs, nodes.rank()) - theirs.begin())});
  }
}

std::optional<int> UcxPort::first_unready() {
  const std::scoped_lock lock(mutex_);
  worker_.progress();
  for (Link& link : links_) {
    if (!link.first_flush) link.first_flush = worker_.flush(link.rank);
    if (!link.first_flush->has_ended()) return link.rank;
    check_ucx(link.first_flush->status(), fmt::format("reaching rank {}", link.rank));
  }
  for (Link& link : links_) {
    const std::vector<std::string> lanes = worker_.lanes(link.rank);
    link.is_stream =
        std::ranges::all_of(lanes, [](const auto& lane) { return lane.starts_with("tcp/"); });
  }
  return std::nullopt;
}

UcxRequest UcxPort::put(const Link& link, const std::byte* from, std::size_t bytes,
                        std::uint64_t to) const {
  ucp_ep_h endpoint = worker_.endpoint(link.rank);
  if (endpoint == nullptr) return UcxRequest(UCS_STATUS_PTR(worker_.status(link.rank)));
  const ucp_request_param_t parameters = on_host_memory();
  return UcxRequest(ucx().put(endpoint, from, bytes, to, link.key.get(), &parameters));
}

// A flag must not land before its data, so a flush comes between the two. UCX's fence would block
// for as long as a peer is unreachable.
//
// TCP has no puts. UCX imitates one with a copy, an active message and an answer, and may end the
// process if the peer dies before that answer. So there the message itself names its slot.
void UcxPort::send(int channel, int link, Word number) {
  const Link& to = links_[link];
  const std::size_t bytes = rings_.doorbell(channel).sizes[number % ring_slots][link];
  std::byte* flag = rings_.end_of(Rings::out, channel, link, number);
  const auto remote_flag =
      reinterpret_cast<std::uintptr_t>(to.rings.end_of(Rings::in, channel, to.way_back, number));
  word_at(flag).store(number + 1, std::memory_order_relaxed);
  if (!to.is_stream) {
    return transfers_.push_back({&to, flag, remote_flag, Transfer::Stage::data,
                                 put(to, flag - bytes, bytes, remote_flag - bytes)});
  }
  const Label label{static_cast<std::uint32_t>(channel), static_cast<std::uint32_t>(to.way_back)};
  std::byte* start = flag - bytes - sizeof label;
  std::memcpy(start, &label, sizeof label);
  transfers_.push_back({&to, flag, remote_flag, Transfer::Stage::flag,
                        worker_.send(to.rank, {start, flag + sizeof(Word)})});
}

void UcxPort::receive(std::span<const std::byte> message) const {
  Label label{};
  Word flag = 0;
  if (message.size() < sizeof label + sizeof flag || message.size() > slot_bytes) return;
  const auto body = message.subspan(sizeof label, message.size() - sizeof label - sizeof flag);
  std::memcpy(&label, message.data(), sizeof label);
  std::memcpy(&flag, message.last(sizeof flag).data(), sizeof flag);
  if (std::cmp_greater_equal(label.channel, rings_.channels) ||
      std::cmp_greater_equal(label.link, rings_.links)) {
    return;
  }
  std::byte* end = rings_.end_of(Rings::in, static_cast<int>(label.channel),
                                 static_cast<int>(label.link), flag - 1);
  copy_cold(end - body.size(), body.data(), body.size());
  word_at(end).store(flag);
}

bool UcxPort::advance(Transfer& transfer) const {
  using Stage = Transfer::Stage;
  while (transfer.request.has_ended()) {
    // After a failure no flag may follow. The kernels' waits tell of the loss.
    if (transfer.stage == Stage::flag || transfer.request.status() != UCS_OK) return true;
    const bool has_landed = transfer.stage == Stage::flush;
    transfer.stage = has_landed ? Stage::flag : Stage::flush;
    transfer.request = has_landed
                           ? put(*transfer.link, transfer.flag, sizeof(Word), transfer.remote_flag)
                           : worker_.flush(transfer.link->rank);
  }
  return false;
}

// Kernels do not watch the flags themselves, since UCX promises no order to another processor.
bool UcxPort::count_arrivals(int channel, int link) {
  const std::atomic_ref received(rings_.doorbell(channel).received[link]);
  const Word before = received.load(std::memory_order_relaxed);
  Word count = before;
  while (word_at(rings_.end_of(Rings::in, channel, link, count)).load() == count + 1) ++count;
  if (count != before) received.store(count, std::memory_order_release);
  return count != before;
}

bool UcxPort::work() {
  bool is_busy = false;
  for (int channel = 0; channel < rings_.channels; ++channel) {
    const Word posted =
        std::atomic_ref(rings_.doorbell(channel).posted).load(std::memory_order_acquire);
    for (; sent_[channel] < posted; ++sent_[channel]) {
      for (int link = 0; link < rings_.links; ++link) send(channel, link, sent_[channel]);
      is_busy = true;
    }
  }
  is_busy |= worker_.progress();
  for (std::size_t i = 0; i < transfers_.size();) {
    if (advance(transfers_[i])) {
      std::swap(transfers_[i], transfers_.back());
      transfers_.pop_back();
    } else {
      ++i;
    }
  }
  for (int channel = 0; channel < rings_.channels; ++channel) {
    for (int link = 0; link < rings_.links; ++link) is_busy |= count_arrivals(channel, link);
  }
  return is_busy;
}

// NOLINTBEGIN(bugprone-exception-escape): there is room for every transfer, and UCX has been loaded
bool UcxPort::serve() noexcept {
  was_served_.store(true, std::memory_order_relaxed);
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock && work();
}

void UcxPort::drain() noexcept {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(20);
  const std::scoped_lock lock(mutex_);
  const auto has_unsent = [&] {
    for (int channel = 0; channel < rings_.channels; ++channel) {
      if (std::atomic_ref(rings_.doorbell(channel).posted).load() != sent_[channel]) return true;
    }
    return !transfers_.empty();
  };
  while (has_unsent() && std::chrono::steady_clock::now() < deadline) {
    if (!work()) std::this_thread::yield();
  }
}
// NOLINTEND(bugprone-exception-escape)

bool UcxPort::tend() {
  if (was_served_.exchange(false, std::memory_order_relaxed)) return false;
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock && work();
}

void UcxPort::catch_up() {
  const std::scoped_lock lock(mutex_);
  for (int turn = 0; turn < 1024 && work();) ++turn;
}

bool UcxPort::finish() {
  const std::scoped_lock lock(mutex_);
  work();
  return transfers_.empty() && worker_.flush_for_good();
}

}  // namespace ub::detail
