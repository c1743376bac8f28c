#include "transport/ucx/worker.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <mutex>

#include "base/fail.hpp"
#include "base/fork.hpp"
#include "base/identity.hpp"
#include "base/stopwatch.hpp"
#include "transport/ucx/process_limits.hpp"
#include "transport/ucx/scope.hpp"

namespace ub::detail {

UcxRequest::~UcxRequest() {  // NOLINT(bugprone-exception-escape): UCX has been loaded
  if (UCS_PTR_IS_PTR(result_)) ucx().free_request(result_);
}

ucs_status_t UcxRequest::status() const {
  return UCS_PTR_IS_PTR(result_) ? ucx().request_status(result_) : UCS_PTR_STATUS(result_);
}

UcxWorker::UcxWorker(UcxContext context, const Nodes& nodes)
    : context_(std::move(context)),
      secret_{random_word(), random_word()},
      peers_(nodes.world_size()) {
  struct Making {
    std::mutex mutex;  ///< Ranks that are threads must not count on the same descriptors.
  };
  const std::scoped_lock lock(per_process<Making>().mutex);
  check_descriptors_for_worker(transports_of(context_), static_cast<int>(nodes.far().size()));
  const UcxScope scope;
  ucp_worker_params_t parameters{};
  parameters.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  parameters.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  check_ucx(ucx().create_worker(context_.get(), &parameters, &worker_), "making a worker");
}

UcxWorker::~UcxWorker() {  // NOLINT(bugprone-exception-escape): UCX has been loaded
  disconnect();
  last_flushes_.clear();
  for (Peer& peer : peers_) peer.first_flush.reset();
  ucx().destroy_worker(worker_);
}

std::string UcxWorker::address() const {
  ucp_address_t* data = nullptr;
  std::size_t size = 0;
  check_ucx(ucx().get_address(worker_, &data, &size), "getting a worker's address");
  std::string bytes(reinterpret_cast<const char*>(secret_.data()), sizeof secret_);
  bytes.append(reinterpret_cast<const char*>(data), size);
  ucx().release_address(worker_, data);
  return bytes;
}

void UcxWorker::listen(Receiver receiver) {
  receiver_ = std::move(receiver);
  ucp_am_handler_param_t handler{};
  handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                       UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
  handler.flags = UCP_AM_FLAG_WHOLE_MSG;
  handler.arg = this;
  handler.cb = [](void* self, const void* header, std::size_t header_size, void* data,
                  std::size_t size, const ucp_am_recv_param_t* attributes) {
    const auto& worker = *static_cast<UcxWorker*>(self);
    Secret shown{};
    if (header_size != sizeof shown) return UCS_OK;
    std::memcpy(shown.data(), header, sizeof shown);
    // The comparison takes the same time however much of a guess is right.
    const bool is_from_job = ((shown[0] ^ worker.secret_[0]) | (shown[1] ^ worker.secret_[1])) == 0;
    if (is_from_job && (attributes->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0) {
      worker.receiver_({static_cast<const std::byte*>(data), size});
    }
    return UCS_OK;
  };
  check_ucx(ucx().set_handler(worker_, &handler), "listening for messages");
}

UcxRequest UcxWorker::send(int rank, std::span<const std::byte> bytes) const {
  if (endpoint(rank) == nullptr) return UcxRequest(UCS_STATUS_PTR(status(rank)));
  ucp_request_param_t parameters{};
  parameters.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_FLAGS;
  parameters.memory_type = UCS_MEMORY_TYPE_HOST;  // UCX would otherwise ask CUDA.
  parameters.flags = UCP_AM_SEND_FLAG_EAGER;
  const Secret& secret = peers_[rank].secret;
  return UcxRequest(ucx().send(endpoint(rank), 0, secret.data(), sizeof secret, bytes.data(),
                               bytes.size(), &parameters));
}

void UcxWorker::connect(int rank, const std::string& address) {
  Peer& peer = peers_[rank];
  if (address.size() <= sizeof(Secret)) fail(ErrorCode::system, "rank {} sent no address", rank);
  std::memcpy(peer.secret.data(), address.data(), sizeof(Secret));
  ucp_ep_params_t parameters{};
  parameters.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                          UCP_EP_PARAM_FIELD_ERR_HANDLER;
  parameters.address = reinterpret_cast<const ucp_address_t*>(&address[sizeof(Secret)]);
  parameters.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  parameters.err_handler = {[](void* failed, ucp_ep_h /*endpoint*/, ucs_status_t status) {
                              static_cast<Peer*>(failed)->status = status;
                            },
                            &peer};
  const UcxScope scope;
  ucp_ep_h endpoint = nullptr;
  check_ucx(ucx().create_endpoint(worker_, &parameters, &endpoint),
            fmt::format("connecting to rank {}", rank));
  peer.endpoint = endpoint;
}

void UcxWorker::try_to_connect(int rank, const std::string& address) {
  try {
    connect(rank, address);
  } catch (const Error&) {
    peers_[rank].status = UCS_ERR_UNREACHABLE;
  }
}

ucs_status_t UcxWorker::connection(int rank) {
  std::optional<UcxRequest>& first = peers_[rank].first_flush;
  if (!first) first = flush(rank);
  return first->status();
}

std::vector<std::string> UcxWorker::lanes(int rank) const {
  if (endpoint(rank) == nullptr) return {};
  const std::string text =
      printed_by([&](std::FILE* stream) { ucx().print_endpoint(endpoint(rank), stream); });
  std::vector<std::string> found;
  for (const auto& words : printed_lines(text, "lane[")) {
    const std::string_view lane = words[1];  // As in "1:tcp/eth0.0".
    found.emplace_back(lane.substr(0, lane.rfind('.')).substr(lane.find(':') + 1));
  }
  return found;
}

UcxRequest UcxWorker::flush(int rank) const {
  if (endpoint(rank) == nullptr) return UcxRequest(UCS_STATUS_PTR(status(rank)));
  const ucp_request_param_t parameters{};
  return UcxRequest(ucx().flush(endpoint(rank), &parameters));
}

bool UcxWorker::flush_for_good() {
  for (auto rank = static_cast<int>(last_flushes_.size()); rank < std::ssize(peers_); ++rank) {
    last_flushes_.push_back(flush(rank));
  }
  return std::ranges::all_of(last_flushes_, &UcxRequest::has_ended);
}

void UcxWorker::disconnect() noexcept {  // NOLINT(bugprone-exception-escape): UCX has been loaded
  ucp_request_param_t at_once{};
  at_once.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  at_once.flags = UCP_EP_CLOSE_FLAG_FORCE;
  Stopwatch stopwatch;
  for (Peer& peer : peers_) {
    if (peer.endpoint == nullptr) continue;
    const UcxRequest closing(ucx().close_endpoint(std::exchange(peer.endpoint, nullptr), &at_once));
    while (!closing.has_ended() && stopwatch.elapsed() < std::chrono::seconds(1)) progress();
  }
  has_disconnected_ = true;
}

}  // namespace ub::detail
