#include "adapters/torch/open_requests.hpp"

#include <atomic>
#include <cstddef>
#include <utility>
#include <vector>

#include "base/fail.hpp"

namespace ub::pytorch {

OpenRequests::Ticket OpenRequests::add(Request request, std::shared_ptr<const void> buffer) {
  static std::atomic<Ticket> next = 0;
  const Ticket ticket = next++;
  const std::scoped_lock lock(mutex_);
  entries_.emplace(ticket, Entry{std::move(buffer), std::move(request)});
  return ticket;
}

void OpenRequests::wait(std::span<const Ticket> tickets, Communicator& communicator,
                        Stream stream) {
  std::vector<Request> requests;
  requests.reserve(tickets.size());
  std::vector<std::shared_ptr<const void>> released;
  released.reserve(tickets.size());

  std::unique_lock lock(mutex_);
  for (const Ticket ticket : tickets) {
    const auto found = entries_.find(ticket);
    if (found == entries_.end() || !found->second.request.is_open()) {
      detail::fail(ErrorCode::invalid_state,
                   "a request is not open: an earlier wait for it has failed, or another thread is "
                   "waiting for it");
    }
  }
  for (const Ticket ticket : tickets) requests.push_back(std::move(entries_.at(ticket).request));
  lock.unlock();

  try {
    communicator.wait(requests, stream);
  } catch (...) {
    // A wait that is refused leaves them open. After any other, peers may still use the buffers.
    lock.lock();
    for (std::size_t i = 0; i < tickets.size(); ++i) {
      entries_.at(tickets[i]).request = std::move(requests[i]);
    }
    throw;
  }
  lock.lock();
  for (const Ticket ticket : tickets) {
    if (auto taken = entries_.extract(ticket)) released.push_back(std::move(taken.mapped().buffer));
  }
  lock.unlock();
}

std::pair<std::vector<OpenRequests::Ticket>, bool> OpenRequests::poll(Communicator& communicator) {
  std::vector<std::shared_ptr<const void>> released;  // It outlives the lock.
  const std::scoped_lock lock(mutex_);
  std::vector<Request> requests;
  requests.reserve(entries_.size());
  for (auto& [ticket, entry] : entries_) requests.push_back(std::move(entry.request));
  const auto put_back = [&] {
    auto request = requests.begin();
    for (auto& [ticket, entry] : entries_) entry.request = std::move(*request++);
  };
  bool has_moved = false;
  try {
    has_moved = communicator.poll(requests);
  } catch (...) {
    put_back();
    throw;
  }
  put_back();

  std::vector<Ticket> ended;
  for (const auto& [ticket, entry] : entries_) {
    if (!entry.request.is_open()) ended.push_back(ticket);
  }
  released.reserve(ended.size());
  for (const Ticket ticket : ended)
    released.push_back(std::move(entries_.extract(ticket).mapped().buffer));
  return {std::move(ended), has_moved};
}

void OpenRequests::clear() {
  std::map<Ticket, Entry> released;  // It outlives the lock.
  const std::scoped_lock lock(mutex_);
  released.swap(entries_);
}

}  // namespace ub::pytorch
