#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include <userbuffers/peers.hpp>

#include "manager/manager_failure.hpp"
#include "manager/scratch_owner.hpp"
#include "memory/heap.hpp"
#include "transport/shared_memory.hpp"

namespace ub::detail {

class ManagerCore;

/// One rank's side of a shared region: it keeps the region from reuse, and is the host's end of
/// the barrier in userbuffers/peers.hpp. Its manager owns it until `unshare`.
class Share final : public PeerLinks::Listener,
                    public ManagerFailure::Source,
                    public ScratchOwner,
                    public std::enable_shared_from_this<Share> {
 public:
  /// Collective, within the manager's set-up lock.
  Share(ManagerCore& manager, const void* pointer);

  [[nodiscard]] const Birth& birth() const { return heap_->birth(); }
  /// Alike on all ranks.
  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] const Peers& peers() const { return peers_; }
  [[nodiscard]] std::size_t overhead() const { return flags_[peers_.rank]->size(); }

  /// Throws if a barrier, or else the manager, has failed.
  void check();
  /// No peer touches the region any more.
  void unpin() {
    is_shared_ = false;
    heap_->unpin(region_);
  }
  /// The watching thread may hold the object a little past that.
  [[nodiscard]] bool is_shared() const { return is_shared_; }

  void note_report() override { failure(); }
  void on_ranks_gone(const RankSet& ranks) override;
  void on_notice(int /*rank*/, const Notice& /*notice*/) override {}
  void on_tick(std::chrono::nanoseconds passed) override;

  [[nodiscard]] const Roster& roster() const override { return roster_; }
  // Its kernels are the user's own. They give up once the manager has failed.
  [[nodiscard]] std::optional<Blueprint::Communicator> blueprint() const override { return {}; }
  void interrupt(std::string_view /*reason*/) override {}
  [[nodiscard]] std::unique_lock<std::mutex> hold_calls() override { return {}; }
  void admit_calls() override {}
  [[nodiscard]] Outline outline() override;
  void vacate(Whose whose) override;
  void commit() override;
  void connect(Group& group, const Restart& restart) override;
  void retire(int world_rank) override;

 private:
  void set_up(const void* pointer);
  std::optional<Error> failure();

  ManagerCore& manager_;  ///< Only for what the manager itself calls.
  Roster roster_;
  std::shared_ptr<Heap> heap_;
  std::shared_ptr<ManagerFailure> manager_failure_;
  Descriptor region_;
  std::atomic<bool> is_shared_ = true;
  std::uint64_t id_ = 0;
  SharedMemory flags_;
  MemoryPointer mailbox_;
  Peers peers_{};
  std::chrono::milliseconds timeout_;
  std::optional<ForkHooks> fork_hooks_;
};

}  // namespace ub::detail
