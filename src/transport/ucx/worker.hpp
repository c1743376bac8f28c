#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "bootstrap/nodes.hpp"
#include "transport/ucx/context.hpp"

namespace ub::detail {

/// An operation that UCX has been given. It must go before its worker does.
class UcxRequest {
 public:
  explicit UcxRequest(ucs_status_ptr_t result = nullptr) : result_(result) {}
  UcxRequest(UcxRequest&& other) noexcept : result_(std::exchange(other.result_, nullptr)) {}
  UcxRequest& operator=(UcxRequest&& other) noexcept {
    std::swap(result_, other.result_);
    return *this;
  }
  ~UcxRequest();

  [[nodiscard]] ucs_status_t status() const;
  [[nodiscard]] bool has_ended() const { return status() != UCS_INPROGRESS; }

 private:
  ucs_status_ptr_t result_;
};

/// A worker and its endpoints. One thread at a time may use it, and no call waits for a peer.
///
/// UCX accepts a connection from anyone. So a worker's address includes a random secret, and the
/// worker drops every message that does not carry it. Addresses travel only through the bootstrap.
class UcxWorker {
 public:
  /// It may connect to the ranks of the other nodes.
  UcxWorker(UcxContext context, const Nodes& nodes);
  UcxWorker(const UcxWorker&) = delete;
  UcxWorker& operator=(const UcxWorker&) = delete;
  ~UcxWorker();

  [[nodiscard]] std::string address() const;
  /// Whether anything happened.
  bool progress() { return !has_disconnected_ && ucx().progress(worker_) != 0; }

  /// `receiver` gets each active message, within `progress`.
  using Receiver = std::function<void(std::span<const std::byte>)>;
  void listen(Receiver receiver);
  /// An active message, whose bytes must stay until the request has ended.
  [[nodiscard]] UcxRequest send(int rank, std::span<const std::byte> bytes) const;

  void connect(int rank, const std::string& address);
  /// The same, where a failure only sets the rank's `status`.
  void try_to_connect(int rank, const std::string& address);
  /// UCS_INPROGRESS until the connection is complete or has failed. Send nothing before then: UCX
  /// 1.13 would queue a message of its own, and abort the process if the peer dies as that leaves.
  ucs_status_t connection(int rank);
  /// Null where there is none, or it has failed.
  [[nodiscard]] ucp_ep_h endpoint(int rank) const {
    return peers_[rank].status == UCS_OK ? peers_[rank].endpoint : nullptr;
  }
  /// Why an endpoint has failed, or UCS_OK.
  [[nodiscard]] ucs_status_t status(int rank) const { return peers_[rank].status; }
  /// Each lane's transport and device, as in "tcp/eth0".
  [[nodiscard]] std::vector<std::string> lanes(int rank) const;

  /// It ends when all that has been given to the endpoint has left. That may not have arrived yet.
  [[nodiscard]] UcxRequest flush(int rank) const;
  /// The first call flushes every endpoint. They all say whether that has ended.
  bool flush_for_good();
  /// Ends every request at once, and all progress. UCX would answer a late peer from a new
  /// endpoint, and that aborts the peer's process if it has already heard from the old one.
  void disconnect() noexcept;

 private:
  using Secret = std::array<std::uint64_t, 2>;

  struct Peer {
    Secret secret{};
    ucp_ep_h endpoint = nullptr;
    ucs_status_t status = UCS_OK;
    std::optional<UcxRequest> first_flush;
  };

  UcxContext context_;
  Secret secret_;
  ucp_worker_h worker_ = nullptr;
  Receiver receiver_;
  std::vector<Peer> peers_;  ///< By rank.
  std::vector<UcxRequest> last_flushes_;
  bool has_disconnected_ = false;
};

}  // namespace ub::detail
