#pragma once

// The arguments and handles of `Communicator::send_recv`, `isend` and `irecv`.

#include <cstddef>
#include <cstdint>
#include <memory>

#include <userbuffers/export.hpp>
#include <userbuffers/types.hpp>

namespace ub {

namespace detail {
class RequestCore;
struct Access;
}  // namespace detail

/// A message to `peer`. It is matched with that rank's next Recv from this one, which must have the
/// same count, type and options.
struct Send {
  const void* data = nullptr;
  std::size_t count = 0;
  DataType type{};
  int peer = 0;
  CallOptions options{};
};

/// A message from `peer`. Its buffer overlaps no other open message's.
struct Recv {
  void* data = nullptr;
  std::size_t count = 0;
  DataType type{};
  int peer = 0;
  CallOptions options{};
};

/// What `Communicator::probe` tells of a message that no receive has taken yet.
struct Envelope {
  std::size_t count = 0;
  DataType type{};
  CallOptions options{};
};

/// How many sends and receives a communicator can have open at once, in a batch and as requests.
inline constexpr std::size_t max_open_transfers = 1024;

/// A send or receive that is open until `Communicator::wait` takes it. Its buffer must stay until
/// then. Destroying one that no wait has covered aborts its communicator, since the peer would
/// otherwise be matched with a later message.
class USERBUFFERS_API Request {
 public:
  Request() noexcept = default;
  Request(Request&&) noexcept = default;
  Request& operator=(Request&&) noexcept = default;
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  ~Request() = default;

  /// False once it has been waited for or moved from.
  [[nodiscard]] bool is_open() const noexcept { return core_ != nullptr; }

 private:
  friend struct detail::Access;

  explicit Request(std::shared_ptr<detail::RequestCore> core) noexcept;

  std::shared_ptr<detail::RequestCore> core_;
};

}  // namespace ub
