#include <utility>

#include "adapters/c/call.hpp"

using namespace ub;
using namespace ub::detail::c;

namespace {

static_assert(UB_MAX_OPEN_TRANSFERS == max_open_transfers);

/// A Send or a Recv.
template <class Message, class Struct>
Message convert(const Struct* given, std::string_view name) {
  const Struct message = read_struct(&required(given, name), name);
  return {.data = message.data,
          .count = message.count,
          .type = static_cast<DataType>(message.type),
          .peer = message.peer,
          .options = call_options(message.options)};
}

/// The caller's array may be of another release, so its entries lie their own struct_size apart.
template <class Message, class Struct>
std::vector<Message> convert_all(const Struct* given, std::size_t count, std::string_view name) {
  if (count == 0) return {};
  if (count > max_open_transfers) {
    detail::fail(ErrorCode::invalid_argument, "{} has {} entries, and at most {} can be open", name,
                 count, max_open_transfers);
  }
  const std::size_t stride = checked_size(&required(given, name), first_size<Struct>, name);
  std::vector<Message> messages;
  messages.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    const auto* entry =
        reinterpret_cast<const Struct*>(reinterpret_cast<const std::byte*>(given) + i * stride);
    if (entry->struct_size != stride) {
      detail::fail(ErrorCode::invalid_argument,
                   "the struct_size of {}[{}] is {}, and the first entry's is {}", name, i,
                   entry->struct_size, stride);
    }
    messages.push_back(convert<Message>(entry, name));
  }
  return messages;
}

/// For `isend` and `irecv`.
template <class Message, auto Method>
ub_status open_request(ub_communicator* communicator, const auto* arguments, Stream stream,
                       ub_request** request) {
  return guarded([&] {
    const Message message = or_refuse(communicator, stream, [&] {
      required(request, "request");
      return convert<Message>(arguments, "arguments");
    });
    // The handle comes first: a request that could not be handed out would abort the communicator.
    auto handle = std::make_unique<Request>();
    *handle = (unwrap(communicator).*Method)(message, stream);
    *request = handle_of(handle.release());
  });
}

/// The requests behind some handles, side by side, as `wait` takes them. Those that are still open
/// at the end go back to their handles.
class BorrowedRequests {
 public:
  explicit BorrowedRequests(std::span<ub_request* const> handles)
      : handles_(handles), requests_(handles.size()) {
    for (std::size_t i = 0; i < handles_.size(); ++i) {
      if (handles_[i] != nullptr) requests_[i] = std::move(*object_of(handles_[i]));
    }
  }
  BorrowedRequests(const BorrowedRequests&) = delete;
  BorrowedRequests& operator=(const BorrowedRequests&) = delete;
  ~BorrowedRequests() {
    for (std::size_t i = 0; i < handles_.size(); ++i) {
      if (requests_[i].is_open()) *object_of(handles_[i]) = std::move(requests_[i]);
    }
  }

  [[nodiscard]] std::span<Request> all() { return requests_; }

 private:
  std::span<ub_request* const> handles_;
  std::vector<Request> requests_;
};

}  // namespace

ub_status ub_send(ub_communicator* communicator, const void* data, size_t count, ub_data_type type,
                  int peer, ub_stream stream, const ub_call_options* options) {
  return plain<&Communicator::send>(communicator, stream, options, data, count,
                                    static_cast<DataType>(type), peer);
}

ub_status ub_recv(ub_communicator* communicator, void* data, size_t count, ub_data_type type,
                  int peer, ub_stream stream, const ub_call_options* options) {
  return plain<&Communicator::recv>(communicator, stream, options, data, count,
                                    static_cast<DataType>(type), peer);
}

ub_status ub_send_recv(ub_communicator* communicator, const ub_send_arguments* sends,
                       size_t send_count, const ub_recv_arguments* recvs, size_t recv_count,
                       ub_stream stream) {
  return guarded([&] {
    const auto [outgoing, incoming] = or_refuse(communicator, stream, [&] {
      return std::pair{convert_all<Send>(sends, send_count, "sends"),
                       convert_all<Recv>(recvs, recv_count, "recvs")};
    });
    unwrap(communicator).send_recv(outgoing, incoming, stream);
  });
}

ub_status ub_isend(ub_communicator* communicator, const ub_send_arguments* arguments,
                   ub_stream stream, ub_request** request) {
  return open_request<Send, &Communicator::isend>(communicator, arguments, stream, request);
}

ub_status ub_irecv(ub_communicator* communicator, const ub_recv_arguments* arguments,
                   ub_stream stream, ub_request** request) {
  return open_request<Recv, &Communicator::irecv>(communicator, arguments, stream, request);
}

ub_status ub_wait(ub_communicator* communicator, ub_request* const* requests, size_t count,
                  ub_stream stream) {
  return guarded([&] {
    // As in C++, a wait that fails here skips no message, so it does not count as a refusal.
    if (count > 0) required(requests, "requests");
    BorrowedRequests borrowed({requests, count});
    unwrap(communicator).wait(borrowed.all(), stream);
  });
}

int ub_request_is_open(const ub_request* request) {
  return request != nullptr && object_of(request)->is_open() ? 1 : 0;
}

void ub_request_destroy(ub_request* request) { delete object_of(request); }
