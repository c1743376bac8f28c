// Sends and receives as operators: one at a time, in a batch, and as requests.

#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "adapters/torch/operators.hpp"
#include "base/fail.hpp"

namespace ub::pytorch {
namespace {

using Tensors = std::vector<Tensor>;
using Peers = std::vector<std::int64_t>;

Send send_of(Call& call, const Operand& input, int peer) {
  const Elements elements = moved(input, input.count());
  return {call.read(input), elements.count, elements.type, peer, call.options_for(input)};
}

Recv recv_of(const Call& call, const Operand& output, int peer) {
  output.expect_contiguous();
  const Elements elements = moved(output, output.count());
  return {output.data(), elements.count, elements.type, peer, call.options_for(output)};
}

void send(Call& call, const Tensor& input, std::int64_t peer) {
  const Send message =
      send_of(call, Operand(call.group(), "input", input), call.checked_rank("peer", peer));
  call.group().enqueue([&](Communicator& comm, Stream stream) {
    comm.send(message.data, message.count, message.type, message.peer, stream, message.options);
  });
}

void recv_out(Call& call, const Tensor& output, std::int64_t peer) {
  const Recv message =
      recv_of(call, Operand(call.group(), "output", output), call.checked_rank("peer", peer));
  call.group().enqueue([&](Communicator& comm, Stream stream) {
    comm.recv(message.data, message.count, message.type, message.peer, stream, message.options);
  });
}

Tensor recv(Call& call, const Shape& shape, Dtype dtype, std::int64_t peer) {
  Tensor output = new_tensor(call.group(), Home::pytorch, dtype, shape);
  recv_out(call, output, peer);
  return output;
}

/// Gives `message_of(call, operand, peer)` for each tensor of a list, and its peer in another.
template <class Message, class MessageOf>
std::vector<Message> messages_of(Call& call, std::string_view name, const Tensors& tensors,
                                 std::string_view peers_name, const Peers& peers,
                                 MessageOf message_of) {
  if (tensors.size() != peers.size()) {
    detail::fail(ErrorCode::invalid_argument, "{} is {}, but must have a rank for each of {} {}",
                 peers_name, to_text(peers), tensors.size(), name);
  }
  std::vector<Message> messages;
  messages.reserve(tensors.size());
  for (const Operand& operand : operands_of(call.group(), name, tensors)) {
    const std::size_t i = messages.size();
    const int peer = call.checked_rank(fmt::format("{}[{}]", peers_name, i), peers[i]);
    messages.push_back(message_of(call, operand, peer));
  }
  return messages;
}

void send_recv(Call& call, const Tensors& inputs, const Peers& send_peers, const Tensors& outputs,
               const Peers& recv_peers) {
  const auto sends = messages_of<Send>(call, "inputs", inputs, "send_peers", send_peers, send_of);
  const auto recvs = messages_of<Recv>(call, "outputs", outputs, "recv_peers", recv_peers, recv_of);
  call.group().enqueue(
      [&](Communicator& comm, Stream stream) { comm.send_recv(sends, recvs, stream); });
}

/// Runs `open(communicator, stream)`, and keeps its request and `buffer` in the group.
template <class Open>
OpenRequests::Ticket open_request(const Call& call, const Tensor& buffer, Open open) {
  auto kept = std::make_shared<Tensor>(buffer);
  Request request;
  call.group().enqueue([&](Communicator& comm, Stream stream) { request = open(comm, stream); });
  return call.group().requests().add(std::move(request), std::move(kept));
}

/// It also gives the copy that it sends in place of an input that is not contiguous, if any.
std::tuple<OpenRequests::Ticket, Tensors> isend(Call& call, const Tensor& input,
                                                std::int64_t peer) {
  const Send message =
      send_of(call, Operand(call.group(), "input", input), call.checked_rank("peer", peer));
  const Tensors& copies = call.copies();
  const auto open = [&](Communicator& comm, Stream stream) { return comm.isend(message, stream); };
  return {open_request(call, copies.empty() ? input : copies.front(), open), copies};
}

OpenRequests::Ticket irecv(Call& call, const Tensor& output, std::int64_t peer) {
  const Recv message =
      recv_of(call, Operand(call.group(), "output", output), call.checked_rank("peer", peer));
  return open_request(
      call, output, [&](Communicator& comm, Stream stream) { return comm.irecv(message, stream); });
}

}  // namespace

void add_point_to_point(CollectiveOperators& operators) {
  operators.add<send>("send", "Tensor input, int peer, *,", "()");
  operators.add<recv>("recv", "SymInt[] shape, ScalarType dtype, int peer, *,", "Tensor");
  operators.add_out<recv_out>("recv_out", "Tensor(a!) output, int peer, *,");
  operators.add_out<send_recv>(
      "send_recv", "Tensor[] inputs, int[] send_peers, Tensor(a!)[] outputs, int[] recv_peers, *,");
  // Only _requests.py calls these two.
  operators.add<isend>("_isend", "Tensor input, int peer, *,", "(int, Tensor[])");
  operators.add<irecv>("_irecv", "Tensor(a!) output, int peer, *,", "int");
}

}  // namespace ub::pytorch
