#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include <userbuffers/communicator.hpp>

namespace ub::pytorch {

/// A group's open sends and receives, each with what keeps its buffer alive. An operator can return
/// no object of ours, so Python knows each by a number. A buffer that no wait has released stays
/// until the group recovers or ends, since a call that is under way may still use it. Thread-safe.
class OpenRequests {
 public:
  /// No two requests of a process have the same.
  using Ticket = std::int64_t;

  [[nodiscard]] Ticket add(Request request, std::shared_ptr<const void> buffer);
  /// Throws if one of them is not open, or another thread is waiting for it.
  void wait(std::span<const Ticket> tickets, Communicator& communicator, Stream stream);
  /// Communicator::poll for all of them, in a host group that only one thread uses. Gives the
  /// tickets of all that have ended, and whether anything moved.
  std::pair<std::vector<Ticket>, bool> poll(Communicator& communicator);
  /// Releases every request and its buffer, once a recovery has ended them.
  void clear();

 private:
  struct Entry {
    std::shared_ptr<const void> buffer;
    Request request;  ///< It ends before its buffer does.
  };

  /// Releasing a buffer may wait for the GIL, so that never happens under this lock.
  std::mutex mutex_;
  std::map<Ticket, Entry> entries_;
};

}  // namespace ub::pytorch
