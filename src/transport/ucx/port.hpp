#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "transport/fabric.hpp"
#include "transport/ucx/helper_thread.hpp"
#include "transport/ucx/worker.hpp"

namespace ub::detail {

/// Which of the pipeline's channels a port carries: every `count`th, from `index` on. Only the
/// first carries the FIFOs, and any other has a HelperThread.
struct Stripe {
  int index = 0;
  int count = 1;
};

/// Sends each message as one active message, which the receiving port copies into its slot and then
/// counts. A put followed by a flag would not do: UCX may send the two on different lanes, and on
/// InfiniBand a flush between them ends before the data has reached the peer's memory.
///
/// In a large world it connects at first only to its counterparts, and to any other rank when it
/// has something for that rank.
///
/// It has a worker of its own, so that nothing can reach its memory once it is gone. Thread-safe.
class UcxPort final : public Port {
 public:
  UcxPort(UcxContext context, const Nodes& nodes, PortMemory memory, Server server, Stripe stripe);
  UcxPort(const UcxPort&) = delete;
  UcxPort& operator=(const UcxPort&) = delete;
  ~UcxPort() override {
    helper_.reset();
    worker_.disconnect();
  }

  /// What the peers need of this port, and the same of every rank's.
  [[nodiscard]] std::string address() const { return worker_.address(); }
  void connect(const std::vector<std::string>& addresses);
  /// A rank with which the connection is not yet complete, if there is one. Throws where it never
  /// will be.
  std::optional<int> first_unready();

  [[nodiscard]] bool has_closed(int rank) const override { return closed_[rank]; }
  [[nodiscard]] RankSet contacts() override;
  bool serve() noexcept override;
  void drain() noexcept override;
  void stop() noexcept override;

  // For the progress thread.
  [[nodiscard]] Server server() const { return server_; }
  /// Serves, unless a caller has done so since the last time. Whether it found work.
  bool tend();
  /// Counts all that has arrived.
  void catch_up();
  /// Whether every peer has confirmed all that was posted, or wants no more. Nothing may be posted
  /// after the first call.
  bool finish();

 private:
  enum class Kind : std::uint16_t {
    data,     ///< A message of the rings.
    credit,   ///< How many of those the sender has consumed.
    closing,  ///< The sender is finishing, and wants a receipt for its messages.
    receipt,
  };
  /// What comes before a message's contents.
  struct Label {
    Kind kind;
    std::uint16_t sender;
    std::uint16_t purpose;
    std::uint16_t channel;
  };
  /// A message that is not data.
  struct Control {
    Label label;
    std::uint64_t number;  ///< In a closing: how many the sender has sent to this rank.
  };

  /// A rank of another node.
  struct Peer {
    int rank = 0;
    bool is_contact = false;
    std::string address{};  ///< Until it is connected.
    // These count data and credits, on all channels.
    std::uint64_t sent = 0;
    std::uint64_t arrived = 0;
    std::optional<std::uint64_t> announced{};  ///< By the peer's closing.
    bool has_receipt = false;
    /// This port sends one at the most, since its own closing also frees the peer from waiting.
    std::optional<Control> control{};
    /// Its first Queue for each purpose, if it has any. The other channels' follow.
    std::array<std::optional<std::size_t>, purposes> first_queues{};
  };

  /// The two rings of one channel and link.
  struct Queue {
    const Rings* rings;
    int link;
    std::size_t peer;
    Control credit;  ///< The latest that was sent. Its label is that of the data too.
    UcxRequest credit_request{};
    std::uint64_t sent = 0;

    [[nodiscard]] Doorbell& doorbell() const { return rings->doorbell(credit.label.channel); }
    [[nodiscard]] std::byte* end_of(Rings::Way way, std::uint64_t number) const {
      return rings->end_of(way, credit.label.channel, link, number);
    }
    /// 1 more than the number of the message in a slot. Only the slot's own port uses it.
    [[nodiscard]] std::uint64_t& flag_of(Rings::Way way, std::uint64_t number) const {
      return *reinterpret_cast<std::uint64_t*>(end_of(way, number));
    }
    [[nodiscard]] std::uint64_t posted() const;
    [[nodiscard]] std::uint64_t consumed() const;
    [[nodiscard]] bool has_news() const { return posted() != sent || consumed() != credit.number; }
  };

  [[nodiscard]] Stripe stripe_of(Purpose purpose) const {
    return purpose == Purpose::pipeline ? stripe_ : Stripe{};
  }
  void add_queues(Purpose purpose, const std::vector<int>& ranks);

  // These need the lock.
  bool work();
  /// Whether the connection is complete or has failed. The first call opens it.
  bool can_send_to(Peer& peer);
  [[nodiscard]] Peer* find_peer(int rank);
  [[nodiscard]] bool has_unsent() const;
  void send_data(Queue& queue);
  bool send_credit(Queue& queue);
  void send_control(Peer& peer, Kind kind);
  void receive(std::span<const std::byte> message);
  static void deliver(const Queue& queue, std::uint64_t number,
                      std::span<const std::byte> contents);

  Server server_;
  Stripe stripe_;
  std::uint16_t rank_;
  UcxContext context_;
  PortMemory memory_;
  std::shared_ptr<ucp_mem> registration_;
  std::atomic<bool> was_served_ = false;
  std::vector<std::atomic<bool>> closed_;  ///< By rank.

  std::mutex mutex_;
  UcxWorker worker_;
  std::vector<Peer> peers_;
  std::vector<Queue> queues_;
  std::vector<UcxRequest> transfers_;
  std::optional<HelperThread> helper_;  ///< Only the progress thread touches it.
};

}  // namespace ub::detail
