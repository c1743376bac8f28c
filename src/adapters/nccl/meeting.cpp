#include "adapters/nccl/meeting.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <optional>

#include "base/limits.hpp"
#include "base/quantities.hpp"
#include "base/stopwatch.hpp"

namespace ub::detail::stand_in {
namespace {

constexpr int socket_flags = SOCK_CLOEXEC | SOCK_NONBLOCK;

FileDescriptor open_socket() {
  return FileDescriptor(::socket(AF_UNIX, SOCK_SEQPACKET | socket_flags, 0));
}

/// An endpoint's address is abstract, so it leaves no file, and ends with its process.
struct Address : sockaddr_un {
  Address(std::uint64_t name, int endpoint) : sockaddr_un{AF_UNIX, {}} {
    fmt::format("ub-run-{:016x}-{:02}", name, endpoint).copy(&sun_path[1], sizeof sun_path - 1);
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(this); }
};

/// Any process can reach an abstract address, and the heap's secrets travel over these sockets.
bool is_of_this_user(const FileDescriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == ::geteuid();
}

/// Empty where no rank has that endpoint.
FileDescriptor call_endpoint(std::uint64_t name, int endpoint) {
  FileDescriptor socket = open_socket();
  const Address address(name, endpoint);
  if (::connect(socket.get(), address.get(), sizeof address) != 0 || !is_of_this_user(socket))
    return {};
  return socket;
}

std::optional<int> known(int rank) { return rank < 0 ? std::nullopt : std::optional(rank); }
std::string name_of(int rank) { return rank < 0 ? "a rank" : fmt::format("rank {}", rank); }

[[noreturn]] void fail_for_loss(int rank) {
  throw Error(ErrorCode::peer_lost, name_of(rank) + " has died or left", known(rank));
}

/// Returns once one of the sockets can be read or has closed.
void await(std::span<pollfd> sockets, int rank, const Meeting::Limit& limit) {
  if (wait_up_to(limit.timeout, [&](std::chrono::milliseconds moment) {
        limit.check();
        return ::poll(sockets.data(), sockets.size(), static_cast<int>(moment.count())) > 0;
      })) {
    return;
  }
  throw Error(
      ErrorCode::timeout,
      fmt::format("{} did not arrive within {}", name_of(rank), format_duration(limit.timeout)),
      known(rank));
}

/// A link holds one small message at a time, so this never has to wait. If the peer has gone, the
/// next receive says so.
void send_to(const FileDescriptor& socket, std::span<const std::byte> bytes) {
  if (::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) < 0 && errno != EPIPE &&
      errno != ECONNRESET) {
    fail_with_errno("sending to a rank");
  }
}

/// Gives the size of the message, which is 0 if the peer has gone.
std::size_t receive_from(const FileDescriptor& socket, int rank, std::span<std::byte> bytes,
                         const Meeting::Limit& limit) {
  pollfd readable{socket.get(), POLLIN, 0};
  await({&readable, 1}, rank, limit);
  return std::max<ssize_t>(::recv(socket.get(), bytes.data(), bytes.size(), MSG_TRUNC), 0);
}

}  // namespace

Meeting::Meeting(std::uint64_t name) noexcept : name_(name) {
  plug_standard_descriptors();
  listener_ = open_socket();
  for (int endpoint = 0; endpoint < max_node_ranks && endpoint_ < 0; ++endpoint) {
    const Address address(name, endpoint);
    if (::bind(listener_.get(), address.get(), sizeof address) == 0) endpoint_ = endpoint;
  }
  if (endpoint_ < 0 || ::listen(listener_.get(), SOMAXCONN) != 0) leave();
}

void Meeting::leave() noexcept {
  listener_ = {};
  links_.clear();
}

bool Meeting::open(int rank, int size, const Limit& limit) {
  rank_ = rank;
  size_ = size;
  bool is_open = false;
  try {
    is_open =
        listener_ && endpoint_ < size && (is_hub() ? call_all_endpoints(limit) : answer_hub(limit));
  } catch (const Error& error) {
    // A rank that cannot take part leaves, and the others then leave too.
    if (error.code() != ErrorCode::peer_lost) {
      leave();
      throw;
    }
  }
  if (!is_open) leave();
  listener_ = {};
  return is_open;
}

bool Meeting::call_all_endpoints(const Limit& limit) {
  std::uint32_t present = 1U << rank_;
  for (int endpoint = 0; endpoint < endpoint_; ++endpoint) {
    Link& link = links_.emplace_back(call_endpoint(name_, endpoint));
    if (!link.socket) return false;
    introduce(link, limit);
    present |= 1U << link.rank;
  }
  if (present != (1U << size_) - 1) return false;
  for (const Link& link : links_) send_to(link.socket, std::as_bytes(std::span(&size_, 1)));
  return true;
}

bool Meeting::answer_hub(const Limit& limit) {
  // The hub never accepts this call. It only ends when the hub gives up or dies.
  const FileDescriptor watch = call_endpoint(name_, size_ - 1);
  if (!watch) return false;
  while (links_.empty()) {
    std::array sockets{pollfd{listener_.get(), POLLIN, 0}, pollfd{watch.get(), POLLIN, 0}};
    await(sockets, -1, limit);
    FileDescriptor socket(::accept4(listener_.get(), nullptr, nullptr, socket_flags));
    if (!socket) return false;
    if (is_of_this_user(socket)) links_.emplace_back(std::move(socket));
  }
  Link& hub = links_.front();
  introduce(hub, limit);
  int present = 0;
  receive_from(hub.socket, hub.rank, std::as_writable_bytes(std::span(&present, 1)), limit);
  return present == size_;
}

void Meeting::introduce(Link& link, const Limit& limit) const {
  send_to(link.socket, std::as_bytes(std::span(&rank_, 1)));
  receive_from(link.socket, -1, std::as_writable_bytes(std::span(&link.rank, 1)), limit);
  if (link.rank < 0 || link.rank >= size_) fail_for_loss(-1);
}

void Meeting::all_gather(std::span<const std::byte> mine, std::span<std::byte> all,
                         const Limit& limit) {
  if (links_.empty()) fail(ErrorCode::invalid_state, "an earlier exchange of the ranks has failed");
  try {
    if (is_hub()) {
      std::ranges::copy(mine, &all[rank_ * mine.size()]);
      for (const auto& [socket, rank] : links_) {
        const auto part = all.subspan(rank * mine.size(), mine.size());
        if (receive_from(socket, rank, part, limit) == part.size()) continue;
        // One byte in place of the result tells the others who is to blame.
        const std::array lost{static_cast<std::byte>(rank)};
        for (const Link& link : links_) send_to(link.socket, lost);
        fail_for_loss(rank);
      }
      for (const Link& link : links_) send_to(link.socket, all);
    } else {
      const auto& [socket, hub] = links_.front();
      send_to(socket, mine);
      const std::size_t size = receive_from(socket, hub, all, limit);
      if (size != all.size()) fail_for_loss(size == 1 ? static_cast<int>(all[0]) : hub);
    }
  } catch (...) {
    leave();
    throw;
  }
}

}  // namespace ub::detail::stand_in
