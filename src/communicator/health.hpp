#pragma once

#include <atomic>
#include <csignal>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <userbuffers/communicator.hpp>

#include "base/stopwatch.hpp"
#include "communicator/fault.hpp"
#include "communicator/long_wait.hpp"
#include "communicator/wait_chain.hpp"
#include "manager/manager_core.hpp"

namespace ub::detail {

/// The host's side of a communicator's mailbox. It tells kernels of lost peers and aborts, and
/// turns what they report into the one Error that the communicator has from then on.
///
/// It passes a fault on to every rank, since kernels tell only their own node, and only it knows
/// who is at the end of a chain of waits.
class Health final : public PeerLinks::Listener,
                     public ManagerFailure::Source,
                     public std::enable_shared_from_this<Health> {
 public:
  using Callback = std::function<void(const Error&)>;

  /// `topic` is the communicator's name among the ranks.
  Health(const ManagerCore& manager, Roster roster, std::uint64_t topic,
         const CommunicatorOptions& options);

  /// `controls` start with this rank's shared Control and its own. `port` is its way to other
  /// nodes, if it has any.
  void attach(std::vector<MemoryPointer> controls, std::weak_ptr<Port> port);
  /// The communicator is losing its scratch.
  void detach() { attach({}, {}); }
  /// Forgets the failure, and listens on the manager's new links. The old ones have ended.
  void rejoin(const ManagerCore& manager);
  [[nodiscard]] bool has_run_asleep() const;

  [[nodiscard]] Mailbox* mailbox() const { return reinterpret_cast<Mailbox*>(mailbox_->data()); }

  /// Three loads, where there is none. A failure elsewhere in the manager aborts this communicator
  /// too: a late peer of that call could write to the buffers of this one's.
  std::optional<Error> failure();
  /// Throws the failure, if there is one.
  void check();
  /// The same, after a call on the host. An abort does not undo one that is complete.
  void check_report();

  /// Also for waits that have begun.
  void set_timeout(std::chrono::milliseconds timeout) const;

  /// Asks every rank's kernels to give up.
  void abort(std::string_view reason);

  /// Gives the peers the words for the mismatch that a refused call may lead to.
  void announce_refusal(std::string_view reason);
  /// This rank makes no call from the one of this number on.
  void announce_end(Word next_call);

  /// Once this returns, the callback is not running on another thread, and never runs again.
  void forget_on_error();

  void note_report() override;
  void on_ranks_gone(const RankSet& ranks) override;
  void on_notice(int rank, const Notice& notice) override;
  void on_tick(std::chrono::nanoseconds passed) override;

 private:
  /// What a rank has told of itself.
  struct Peer {
    Word refusals = 0;
    std::string refused_for;
    std::optional<Word> end;
    bool tells_of_closing = false;  ///< Its port does, to this rank's.
  };

  // Here a Fault names world ranks. In the mailbox it names local indices.
  void request_everywhere(const Fault& fault);
  /// Asks this rank's kernels to give up.
  void request(const Fault& fault);
  /// Kernels read the mailbox only while they are stuck. This makes later ones see it on entry.
  void raise_error_word();
  /// It needs the lock.
  void announce(const Fault& fault) const;
  /// What has been reported, or else requested. It needs the lock.
  [[nodiscard]] Fault found_fault() const;
  /// It needs the lock.
  [[nodiscard]] Error error_of(const Fault& fault) const;
  /// Whether a kernel has reported a refusal whose reason is still on its way.
  bool awaits_reason();
  /// Tells the peers whom this rank's kernels or a sub-group's set-up wait for, and the kernels who
  /// will never come.
  void watch_waits(std::chrono::nanoseconds passed);
  /// Whether nothing more will come from a member that has destroyed its communicator.
  [[nodiscard]] bool has_closed(int world_rank) const;
  void call_back(const Error& error);

  MemoryPointer mailbox_;
  std::shared_ptr<MemoryDriver> driver_;
  std::mutex controls_mutex_;  ///< The driver may wait for a kernel within it.
  std::vector<MemoryPointer> controls_;
  Roster roster_;
  Log log_;
  std::uint64_t topic_;
  std::shared_ptr<ManagerFailure> manager_;
  std::shared_ptr<const MemberGather> member_gather_;

  /// An abort or an overlap is a failure at once. Any other fault of a peer is one when a kernel
  /// here has met it.
  std::atomic<bool> fails_at_once_ = false;
  // Only the watching thread uses these three, except in `rejoin`.
  bool has_raised_ = false;  ///< The error word, for a notice.
  bool has_called_back_ = false;
  bool wants_callback_;

  std::mutex mutex_;
  std::weak_ptr<Port> port_;
  PeerLinks::Announcer announce_;
  WaitChain waits_;
  LongWait long_wait_;
  std::vector<Peer> peers_;
  std::optional<Stopwatch> reason_awaited_;
  std::optional<Error> failure_;

  std::recursive_mutex callback_mutex_;  ///< The callback may destroy its communicator.
  Callback on_error_;
  sigset_t callers_signals_{};  ///< The mask of the thread that made the communicator.
};

}  // namespace ub::detail
