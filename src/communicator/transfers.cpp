#include "communicator/transfers.hpp"

#include <algorithm>
#include <numeric>

#include "collectives/messages.hpp"
#include "communicator/prepare.hpp"
#include "protocol/wait_hook.hpp"

namespace ub::detail {

using collective::SendRecv;

std::size_t Transfers::end_count() const { return std::size_t{2} * core_.nodes().world_size(); }

std::uint64_t Transfers::capture_of(Stream stream) const {
  return Timeline{stream, usable_state(*core_.manager().driver().streams, stream)}.capture();
}

Transfers::Entries Transfers::entries_of(std::span<const Send> sends, std::span<const Recv> recvs,
                                         Stream stream) const {
  const Nodes& nodes = core_.nodes();
  Entries entries;
  const auto append = [&](const auto& one, std::string_view name, int (*end_of)(int)) {
    require(judge_no_op(one.options));
    require(judge_count(one.count, one.type));
    require(judge_rank("the peer", one.peer, nodes.world_size()));
    const Buffer buffer{name, one.data, size_in_bytes(one.type, one.count)};
    check_address(buffer);
    const int end = end_of(nodes.local_index_of(one.peer));
    const Signature signature{operation_of<SendRecv>, one.type, one.count, one.options};
    const Word location = buffer.bytes == 0 ? staged : core_.locate(buffer, stream);
    entries.push_back(
        {end, buffer, signature, message_at(end, core_.team(), buffer, location, signature)});
  };
  for (const Send& send : sends) append(send, "a send's buffer", end_to);
  for (const Recv& recv : recvs) append(recv, "a receive's buffer", end_from);
  return entries;
}

Transfers::Entries Transfers::listed_in(std::uint64_t capture) {
  const std::scoped_lock lock(mutex_);
  const auto found = open_.find(capture);
  Entries entries = found == open_.end() ? Entries() : found->second;
  std::ranges::sort(entries, {},
                    [](const Entry& one) { return std::pair(one.end, one.message.id); });
  return entries;
}

std::vector<Transfers::Ticket> Transfers::add(std::uint64_t capture, Entries entries) {
  const std::scoped_lock lock(mutex_);
  if (const auto eager = open_.find(0); capture != 0 && eager != open_.end() &&
                                        !std::ranges::all_of(eager->second, &Entry::is_counted)) {
    fail(ErrorCode::invalid_argument,
         "wait for the open requests before the first capture of a send or receive");
  }
  if (capture != 0) has_been_captured_ = true;
  const auto found = open_.find(capture);
  Entries all = found == open_.end() ? Entries() : found->second;
  if (all.size() + entries.size() > max_open_transfers) {
    fail(ErrorCode::invalid_argument, "{} sends and receives would be open, and the limit is {}",
         all.size() + entries.size(), max_open_transfers);
  }
  std::vector<Ticket> tickets;
  for (Entry& entry : entries) {
    for (const Entry& other : all) {
      if (!is_sending(entry.end) || !is_sending(other.end))
        check_overlap(other.buffer, entry.buffer, std::nullopt);
    }
    tickets.push_back({capture, entry.message.id = ++last_id_});
    all.push_back(std::move(entry));
  }
  open_[capture] = std::move(all);
  return tickets;
}

void Transfers::run(std::span<const Send> sends, std::span<const Recv> recvs, Stream stream) {
  if (sends.empty() && recvs.empty()) return core_.check_awake();
  WaitHook::check_not_inside();
  const std::scoped_lock turn(wait_mutex_);
  const std::uint64_t capture = capture_of(stream);
  const std::vector<Ticket> tickets = add(capture, entries_of(sends, recvs, stream));
  try {
    wait_in_turn(tickets, capture, stream);
  } catch (...) {
    for (const Ticket& ticket : tickets) drop(ticket);
    throw;
  }
}

Transfers::Ticket Transfers::open(std::span<const Send> sends, std::span<const Recv> recvs,
                                  Stream stream) {
  core_.check_awake();
  StreamDriver& streams = *core_.manager().driver().streams;
  const Timeline timeline{stream, usable_state(streams, stream)};
  Entries entries = entries_of(sends, recvs, stream);
  Entry& entry = entries.front();
  entry.stream = stream;
  entry.ready = streams.record(stream, timeline.state);
  entry.is_counted = timeline.is_eager() && has_been_captured_;
  const Ticket ticket = add(timeline.capture(), entries).front();
  if (entry.is_counted) count_request(entry.end, 1, stream);
  return ticket;
}

void Transfers::count_request(int end, int change, Stream stream) {
  try {
    core_.add_in_order(&core_.fifos().running->eager_requests[end], change, stream);
  } catch (const Error& error) {
    core_.abort(fmt::format("it could not count a request: {}", error.what()));
  }
}

void Transfers::wait(std::span<const Ticket> tickets, Stream stream) {
  WaitHook::check_not_inside();
  const std::scoped_lock turn(wait_mutex_);
  wait_in_turn(tickets, capture_of(stream), stream);
}

void Transfers::wait_in_turn(std::span<const Ticket> tickets, std::uint64_t capture,
                             Stream stream) {
  if (std::ranges::any_of(tickets, [&](const Ticket& one) { return one.capture != capture; })) {
    fail(ErrorCode::invalid_argument,
         "a request must be waited for in the capture in which it was opened, and an eager one "
         "outside any capture");
  }
  for (const Ticket& ticket : tickets) check_not_ended(ticket);
  const Entries entries = listed_in(capture);

  std::vector<std::uint16_t> listed(end_count());
  std::vector<std::uint16_t> awaited(end_count());
  for (const Entry& entry : entries) {
    ++listed[entry.end];
    if (std::ranges::count(tickets, entry.message.id, &Ticket::id) != 0)
      awaited[entry.end] = listed[entry.end];
  }
  const int to_self = end_to(core_.team().rank);
  const int from_self = end_from(core_.team().rank);
  awaited[to_self] = awaited[from_self] = std::max(awaited[to_self], awaited[from_self]);
  if (awaited[to_self] > std::min(listed[to_self], listed[from_self])) {
    fail(ErrorCode::invalid_argument,
         "this rank has {} sends to itself and {} receives from itself, so one could never end",
         listed[to_self], listed[from_self]);
  }

  // Where an earlier wait has covered them all, it may have been on another stream.
  std::ranges::max(awaited) == 0 ? core_.follow_calls(stream)
                                 : launch(entries, awaited, capture, stream);
  for (const Entry& entry : entries) {
    if (awaited[entry.end] == 0) continue;
    --awaited[entry.end];
    drop({capture, entry.message.id});
    if (entry.is_counted) count_request(entry.end, -1, stream);
  }
}

void Transfers::launch(const Entries& entries, std::span<const std::uint16_t> awaited,
                       std::uint64_t capture, Stream stream) {
  Prepared<SendRecv> call{};
  CallBuilder builder = core_.builder_of(call, call.launch, stream);
  plan_by_fifos(core_, core_.fifos().for_transfers, call);
  call.running = core_.fifos().running;
  call.buffers_sends = core_.buffers_sends();
  call.is_captured = capture != 0;
  std::vector<MessagesOfEnd> of_ends(awaited.size());
  std::vector<Message> messages;
  for (const Entry& entry : entries) {
    MessagesOfEnd& of_end = of_ends[entry.end];
    if (of_end.count == 0)
      of_end = {static_cast<std::uint16_t>(messages.size()), 0, awaited[entry.end]};
    ++of_end.count;
    messages.push_back(entry.message);
    if (entry.ready && (entry.stream != stream || is_per_thread(stream)))
      core_.manager().driver().streams->wait(stream, *entry.ready);
  }
  call.launch.messages = messages;
  call.leaves_some_open =
      std::reduce(awaited.begin(), awaited.end(), std::size_t{0}) < messages.size();
  builder.lists().fill(call.messages, messages);
  builder.lists().fill(call.of_ends, of_ends);
  // For errors and the log, the call goes by the first message that it waits for, if there is one.
  builder.sign(std::ranges::max_element(entries, {}, [&](const Entry& one) {
                 return awaited[one.end] != 0;
               })->signature);
  core_.launch(call, call.launch, stream);
}

std::size_t Transfers::count_eager() { return listed_in(0).size(); }

void Transfers::end_eager() {
  const std::scoped_lock lock(mutex_);
  open_.erase(0);
  last_id_before_recovery_ = last_id_;
}

void Transfers::check_not_ended(const Ticket& ticket) const {
  if (ticket.capture == 0 && ticket.id <= last_id_before_recovery_)
    fail(ErrorCode::invalid_state, "that request is from before a recovery, which has ended it");
}

bool Transfers::is_open(const Ticket& ticket) {
  check_not_ended(ticket);
  const std::scoped_lock lock(mutex_);
  const auto found = open_.find(ticket.capture);
  return found != open_.end() && std::ranges::any_of(found->second, [&](const Entry& one) {
           return one.message.id == ticket.id;
         });
}

void Transfers::count_refusal(std::uint64_t capture) {
  const std::scoped_lock lock(mutex_);
  const auto found = open_.find(capture);
  if (found == open_.end()) return;
  for (Entry& entry : found->second) ++entry.message.later_refusals;
}

bool Transfers::drop(const Ticket& ticket) {
  const std::scoped_lock lock(mutex_);
  const auto found = open_.find(ticket.capture);
  if (found == open_.end()) return false;
  const bool was_open = std::erase_if(found->second, [&](const Entry& one) {
                          return one.message.id == ticket.id;
                        }) != 0;
  if (found->second.empty()) open_.erase(found);
  return was_open;
}

}  // namespace ub::detail
