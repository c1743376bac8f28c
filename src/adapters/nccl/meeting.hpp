#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "base/file_descriptor.hpp"

namespace ub::detail::stand_in {

/// The bootstrap of one NCCL communicator's ranks, over Unix sockets.
///
/// It sends nothing through NCCL, where a rank that does not run under `ub-run` would pair our
/// all-gather with its own first collective. Nor does it need a time-out to find that a rank is
/// missing. Each rank takes the lowest free *endpoint*, a socket named after the communicator,
/// before it lets NCCL make that communicator. NCCL waits for all ranks. So afterwards the endpoint
/// `size - 1` is taken exactly if every rank is under `ub-run` on this node, and all ranks see the
/// same. The rank with that endpoint is the *hub*, which relays the all-gathers.
class Meeting {
 public:
  /// How long a wait may take. It runs `check` now and then, which may end the wait by throwing.
  struct Limit {
    std::chrono::milliseconds timeout;
    std::function<void()> check;
  };

  /// Takes an endpoint if it can. `name` is alike on all ranks. Local.
  explicit Meeting(std::uint64_t name) noexcept;

  /// Only after NCCL has made the communicator. Gives whether all ranks have come. Collective.
  bool open(int rank, int size, const Limit& limit);

  /// Throws if a rank has left or is late, and from then on for every rank. Collective.
  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all, const Limit& limit);

  template <class Record>
  std::vector<Record> gather(const Record& mine, const Limit& limit) {
    std::vector<Record> all(size_);
    all_gather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)), limit);
    return all;
  }

  /// Ends every peer's wait for this rank.
  void leave() noexcept;

 private:
  struct Link {
    FileDescriptor socket;
    int rank = -1;  ///< At its other end. -1 until that has told.
  };

  bool call_all_endpoints(const Limit& limit);
  bool answer_hub(const Limit& limit);
  /// Both ends of a link tell their rank.
  void introduce(Link& link, const Limit& limit) const;
  [[nodiscard]] bool is_hub() const { return endpoint_ == size_ - 1; }

  std::uint64_t name_;
  int endpoint_ = -1;
  int rank_ = 0;
  int size_ = 0;
  FileDescriptor listener_;
  std::vector<Link> links_;  ///< The hub has one to every other rank, and those have one to it.
};

}  // namespace ub::detail::stand_in
