// The public calls that send and receive, and their requests.

#include <utility>

#include <userbuffers/communicator.hpp>

#include "communicator/prepare.hpp"
#include "manager/access.hpp"

namespace ub {
namespace detail {

/// The state behind a Request. It keeps its communicator alive.
class RequestCore {
 public:
  RequestCore(std::shared_ptr<CommunicatorCore> communicator, Transfers::Ticket ticket)
      : communicator_(std::move(communicator)), ticket_(ticket) {}
  RequestCore(const RequestCore&) = delete;
  RequestCore& operator=(const RequestCore&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): only for want of memory
  ~RequestCore() {
    if (communicator_->transfers().drop(ticket_))
      communicator_->abort("it dropped a request that it had not waited for");
  }

  [[nodiscard]] Transfers::Ticket ticket_in(const CommunicatorCore& communicator) const {
    if (&communicator != communicator_.get())
      fail(ErrorCode::invalid_argument, "that request is another communicator's");
    return ticket_;
  }

 private:
  std::shared_ptr<CommunicatorCore> communicator_;
  Transfers::Ticket ticket_;
};

namespace {

Request open_request(const std::shared_ptr<CommunicatorCore>& core, std::span<const Send> send,
                     std::span<const Recv> recv, Stream stream) {
  const Transfers::Ticket ticket =
      or_refuse(*core, stream, [&] { return core->transfers().open(send, recv, stream); });
  return Access::wrap<Request>(make_fork_safe<RequestCore>(core, ticket));
}

}  // namespace
}  // namespace detail

using detail::Access;

Request::Request(std::shared_ptr<detail::RequestCore> core) noexcept : core_(std::move(core)) {}

void Communicator::send(const void* data, std::size_t count, DataType type, int peer, Stream stream,
                        const CallOptions& options) {
  const Send one{data, count, type, peer, options};
  send_recv({&one, 1}, {}, stream);
}

void Communicator::recv(void* data, std::size_t count, DataType type, int peer, Stream stream,
                        const CallOptions& options) {
  const Recv one{data, count, type, peer, options};
  send_recv({}, {&one, 1}, stream);
}

void Communicator::send_recv(std::span<const Send> sends, std::span<const Recv> recvs,
                             Stream stream) {
  detail::CommunicatorCore& core = *Access::core(*this);
  detail::or_refuse(core, stream, [&] { core.transfers().run(sends, recvs, stream); });
}

Request Communicator::isend(const Send& send, Stream stream) {
  return detail::open_request(Access::core(*this), {&send, 1}, {}, stream);
}

Request Communicator::irecv(const Recv& recv, Stream stream) {
  return detail::open_request(Access::core(*this), {}, {&recv, 1}, stream);
}

// One that throws before its launch skips no message, so it does not count as a refusal.
void Communicator::wait(std::span<Request> requests, Stream stream) {
  detail::CommunicatorCore& core = *Access::core(*this);
  std::vector<detail::Transfers::Ticket> tickets;
  for (const Request& request : requests) {
    if (request.is_open()) tickets.push_back(Access::core(request)->ticket_in(core));
  }
  core.transfers().wait(tickets, stream);
  for (Request& request : requests) request = {};
}

bool Communicator::poll(std::span<Request> requests) {
  detail::CommunicatorCore& core = *Access::core(*this);
  const bool has_moved = core.transfers().poll();
  for (Request& request : requests) {
    if (request.is_open() && !core.transfers().is_open(Access::core(request)->ticket_in(core)))
      request = {};
  }
  return has_moved;
}

std::optional<Envelope> Communicator::probe(int peer) {
  return Access::core(*this)->transfers().probe(peer);
}

bool Communicator::has_left(int peer) const {
  return Access::core(*this)->transfers().has_left(peer);
}

}  // namespace ub
