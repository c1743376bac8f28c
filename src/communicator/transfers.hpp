#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include <userbuffers/point_to_point.hpp>

#include "collectives/buffers.hpp"
#include "collectives/signature.hpp"
#include "device/driver.hpp"
#include "protocol/fifo/messages.hpp"

namespace ub::detail {

class CommunicatorCore;

/// A communicator's open sends and receives. Thread-safe.
///
/// Each kernel gets all that are open, and ends once the awaited ones have. How far the others have
/// come stays on the device. A capture has a list of its own, since its graph replays the kernel.
///
/// A replay knows nothing of the eager requests, and must not take their turn. So once there has
/// been a capture, the device counts the eager requests of each end, in their streams' order.
class Transfers {
 public:
  /// Names an open one.
  struct Ticket {
    std::uint64_t capture;  ///< 0 for an eager one.
    Word id;
  };

  explicit Transfers(CommunicatorCore& core) : core_(core) {}

  /// Opens and waits for a batch.
  void run(std::span<const Send> sends, std::span<const Recv> recvs, Stream stream);
  /// Opens the one send or receive that is given.
  Ticket open(std::span<const Send> sends, std::span<const Recv> recvs, Stream stream);
  void wait(std::span<const Ticket> tickets, Stream stream);
  /// Tells the open requests of a capture, or with 0 the eager ones, of a refused call.
  void count_refusal(std::uint64_t capture);
  [[nodiscard]] std::size_t count_eager();
  /// For a recovery. From now on a wait for any earlier eager request is refused.
  void end_eager();
  /// Whether it was still open.
  bool drop(const Ticket& ticket);

  // The next three are for the host backend, and are in polling.cpp.
  /// Advances all that are open, and closes those that have ended. Gives whether anything moved.
  bool poll();
  [[nodiscard]] std::optional<Envelope> probe(int peer);
  [[nodiscard]] bool has_left(int peer) const;

  [[nodiscard]] bool is_open(const Ticket& ticket);

 private:
  struct Entry {
    int end;
    Buffer buffer;
    Signature signature;
    Message message;
    /// A request's buffer is ready once this stream has reached this event.
    Stream stream{};
    EventPointer ready{};
    bool is_counted = false;  ///< Among the device's `eager_requests`.
  };
  using Entries = std::vector<Entry>;

  [[nodiscard]] std::size_t end_count() const;
  [[nodiscard]] std::uint64_t capture_of(Stream stream) const;
  [[nodiscard]] Entries entries_of(std::span<const Send> sends, std::span<const Recv> recvs,
                                   Stream stream) const;
  void check_not_ended(const Ticket& ticket) const;
  /// Those that are open, by end and then in the order of their opening.
  [[nodiscard]] Entries listed_in(std::uint64_t capture);
  /// Checks them against those that are open, and adds all of them or none.
  std::vector<Ticket> add(std::uint64_t capture, Entries entries);
  /// It needs the `wait_mutex_`. `capture` is that of `stream`.
  void wait_in_turn(std::span<const Ticket> tickets, std::uint64_t capture, Stream stream);
  void count_request(int end, int change, Stream stream);
  void launch(const Entries& entries, std::span<const std::uint16_t> awaited, std::uint64_t capture,
              Stream stream);

  CommunicatorCore& core_;
  /// Held from opening a batch, or taking a kernel's list, until what it has waited for is closed.
  /// So no other thread's kernel, which may be on another stream, ever lists a batch's messages.
  std::mutex wait_mutex_;
  std::mutex mutex_;
  std::map<std::uint64_t, Entries> open_;  ///< By capture, in the order of their opening.
  Word last_id_ = 0;
  std::atomic<Word> last_id_before_recovery_ = 0;
  std::atomic<bool> has_been_captured_ = false;
};

}  // namespace ub::detail
