#include "mapping/sockets.hpp"

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <string>

#include "base/fail.hpp"
#include "base/identity.hpp"

namespace ub::detail {
namespace {

using Secret = std::array<std::uint64_t, 2>;

struct Invitation {
  std::uint64_t name = 0;
  Secret secret{};
};

struct Greeting {
  Secret secret{};
  std::int64_t rank = 0;
};

constexpr int socket_flags = SOCK_CLOEXEC | SOCK_NONBLOCK;

FileDescriptor open_socket() {
  return {::socket(AF_UNIX, SOCK_SEQPACKET | socket_flags, 0), "opening a Unix socket"};
}

/// Calls bind or connect with the abstract address of `name`.
template <class Call>
bool with_address(Call call, const FileDescriptor& socket, std::uint64_t name) {
  const std::string text = fmt::format("userbuffers-{:016x}", name);
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  text.copy(&address.sun_path[1], text.size());
  const auto length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + text.size());
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address), length) == 0;
}

FileDescriptor call_on(int peer, const Invitation& invitation, int rank) {
  FileDescriptor socket = open_socket();
  const Greeting greeting{invitation.secret, rank};
  if (!with_address(::connect, socket, invitation.name) ||
      !send_message(socket, std::as_bytes(std::span(&greeting, 1)))) {
    fail_with_errno(fmt::format("connecting to rank {}'s Unix socket", peer));
  }
  return socket;
}

/// Every peer has connected and greeted by now, so this waits for nobody, strangers included.
void admit_peers(const FileDescriptor& listener, const Secret& secret, const Nodes& nodes,
                 std::vector<FileDescriptor>& sockets) {
  std::set<std::int64_t> missing(std::ranges::upper_bound(nodes.near(), nodes.rank()),
                                 nodes.near().end());
  while (!missing.empty()) {
    FileDescriptor socket(::accept4(listener.get(), nullptr, nullptr, socket_flags),
                          "accepting a peer's connection");
    Greeting greeting;
    FileDescriptor unused;
    const Receipt receipt =
        receive_message(socket, std::as_writable_bytes(std::span(&greeting, 1)), unused);
    if (receipt == Receipt::message && greeting.secret == secret &&
        missing.erase(greeting.rank) != 0) {
      sockets[static_cast<std::size_t>(greeting.rank)] = std::move(socket);
    }
  }
}

/// A message header with room for one descriptor.
struct Envelope {
  Envelope(void* data, std::size_t size) : body{data, size} {
    header.msg_iov = &body;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec body;
  msghdr header{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
};

}  // namespace

std::vector<FileDescriptor> connect_ranks(Group& group, const Nodes& nodes) {
  const auto rank = static_cast<std::size_t>(group.rank());
  std::vector<FileDescriptor> sockets(static_cast<std::size_t>(group.size()));
  FileDescriptor listener;
  const auto invitations = group.gather("opening its socket", [&] {
    const Invitation invitation{random_word(), {random_word(), random_word()}};
    listener = open_socket();
    if (!with_address(::bind, listener, invitation.name) ||
        ::listen(listener.get(), SOMAXCONN) != 0) {
      fail_with_errno("listening on a Unix socket");
    }
    return invitation;
  });
  group.agree("connecting to its peers", [&] {
    for (const int peer : nodes.near()) {
      if (peer < group.rank()) sockets[peer] = call_on(peer, invitations[peer], group.rank());
    }
  });
  group.agree("admitting its peers",
              [&] { admit_peers(listener, invitations[rank].secret, nodes, sockets); });
  return sockets;
}

bool send_message(const FileDescriptor& socket, std::span<const std::byte> message,
                  const FileDescriptor& attachment) {
  Envelope envelope(const_cast<std::byte*>(message.data()), message.size());
  if (attachment) {
    cmsghdr* control = CMSG_FIRSTHDR(&envelope.header);
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    control->cmsg_len = CMSG_LEN(sizeof(int));
    const int number = attachment.get();
    std::memcpy(CMSG_DATA(control), &number, sizeof number);
  } else {
    envelope.header.msg_control = nullptr;
    envelope.header.msg_controllen = 0;
  }
  return ::sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL) >= 0;
}

Receipt receive_message(const FileDescriptor& socket, std::span<std::byte> message,
                        FileDescriptor& attachment) {
  Envelope envelope(message.data(), message.size());
  const ssize_t received = ::recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC);
  if (received < 0) {
    // A reset is reported once, ahead of the messages that the peer sent before it closed.
    const bool may_follow = errno == EAGAIN || errno == EINTR || errno == ECONNRESET;
    return may_follow ? Receipt::nothing : Receipt::closed;
  }
  const cmsghdr* control = CMSG_FIRSTHDR(&envelope.header);
  if (control != nullptr && control->cmsg_type == SCM_RIGHTS) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(control), sizeof number);
    attachment = FileDescriptor(number);
  }
  return static_cast<std::size_t>(received) == message.size() ? Receipt::message : Receipt::closed;
}

}  // namespace ub::detail
