#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>

#include <userbuffers/communicator.hpp>

#include "collectives/planner.hpp"
#include "collectives/tuning_table.hpp"
#include "communicator/block_budget.hpp"
#include "communicator/call_order.hpp"
#include "communicator/health.hpp"
#include "communicator/internode_links.hpp"
#include "communicator/launcher.hpp"
#include "communicator/transfers.hpp"
#include "manager/manager_core.hpp"

namespace ub::detail {

/// The state behind a Communicator: its workspace, call order and health. Queued calls and graphs
/// share it with the user's handle.
class CommunicatorCore final : public ScratchOwner,
                               public std::enable_shared_from_this<CommunicatorCore> {
 public:
  /// Collective over `group`, which has the ranks of `roster`. Only within the manager's set-up
  /// lock.
  CommunicatorCore(std::shared_ptr<ManagerCore> manager, Roster roster, Group& group,
                   const CommunicatorOptions& options, const Sizing& sizing);
  CommunicatorCore(const CommunicatorCore&) = delete;
  CommunicatorCore& operator=(const CommunicatorCore&) = delete;
  ~CommunicatorCore() override;

  /// The user's handle is gone. What is queued keeps the rest alive.
  void close() noexcept;

  /// Runs a call that communicator/prepare.hpp has made.
  void launch(const Call& call, const Launch& launch, Stream stream);
  /// Orders `stream` after this communicator's calls so far, and launches nothing.
  void follow_calls(Stream stream);
  /// Adds to a word of this rank's workspace, in the order of the calls.
  void add_in_order(Word* word, Word value, Stream stream);
  void refuse(std::string_view reason, Stream stream);

  /// A buffer's word in the header. Throws for one that a kernel must not touch.
  [[nodiscard]] Word locate(const Buffer& buffer, Stream stream) const;
  [[nodiscard]] CallBuilder builder_of(Call& call, Launch& launch, Stream stream) const {
    launch.lists = LongLists(fifos_.long_lists, [this, stream](std::span<const std::byte> list) {
      return keep_for_graph(list, stream);
    });
    return {call,         team_,
            nodes(),      id_,
            launch.lists, [this, stream](const Buffer& buffer) { return locate(buffer, stream); }};
  }
  /// Has a planned call name its input's registration in place of staging it, if it can have one.
  KnownAllocationPointer offer_registered_input(Call& call, Stream stream) const;
  [[nodiscard]] std::optional<std::size_t> tuned_limit(const Traits& traits) const;

  void synchronize(Stream stream);
  void set_timeout(std::chrono::milliseconds timeout);
  void order_replays();
  [[nodiscard]] bool buffers_sends() const { return buffers_sends_; }
  void check() const {
    // A recovery has not cleared its failure, which is no longer the cause.
    if (lacking_rank_ >= 0) fail_as_ended();
    health_->check();
    if (!has_scratch_ && health_->has_run_asleep()) fail_asleep("a graph has replayed a call");
  }
  /// The same before a call.
  void check_awake() const {
    check();
    if (!has_scratch_ && !manager_->is_alone()) fail_asleep("the call was made");
  }
  [[nodiscard]] Backlog backlog();
  void abort(std::string_view reason) { health_->abort(reason); }

  // communicator/sleep.cpp has the following.
  void suspend();
  void resume();
  [[nodiscard]] std::optional<Blueprint::Communicator> blueprint() const override;
  void interrupt(std::string_view reason) override { abort(reason); }
  [[nodiscard]] std::unique_lock<std::mutex> hold_calls() override;
  [[nodiscard]] Outline outline() override;
  void vacate(Whose whose) override;
  void commit() override;
  void connect(Group& group, const Restart& restart) override;
  void admit_calls() override;
  void retire(int world_rank) override;

  [[nodiscard]] const Birth& birth() const { return manager_->birth(); }
  [[nodiscard]] const ManagerCore& manager() const { return *manager_; }
  [[nodiscard]] const std::shared_ptr<ManagerCore>& shared_manager() const { return manager_; }
  [[nodiscard]] const Roster& roster() const override { return roster_; }
  [[nodiscard]] const Nodes& nodes() const { return roster_.nodes(); }
  [[nodiscard]] const Team& team() const { return team_; }
  [[nodiscard]] const FifoMemory& fifos() const { return fifos_; }
  [[nodiscard]] Transfers& transfers() { return transfers_; }
  [[nodiscard]] const Planner& planner() const { return planner_; }
  [[nodiscard]] const std::optional<InternodeLinks>& links() const { return links_; }

 private:
  /// What outlives the scratch.
  struct Progress {
    Word next_call = 0;
    Word refusals = 0;  ///< As in `Control::entry`.
    Word first_since_recovery = 0;
  };

  void agree_on_options(Group& group, const CommunicatorOptions& options);
  /// For a newcomer: takes over what the lost rank had agreed, and gives the id.
  std::uint64_t follow_blueprint();
  void consult_tuning_table(Group& group);
  void map_workspaces(Group& group, std::size_t fifo_bytes);
  /// Where the FIFOs' part of a workspace starts.
  [[nodiscard]] std::size_t fifo_offset() const;
  /// Makes the scratch ready for the call after `progress_`.
  void clear_workspace();
  void save_progress();
  /// Has kernels end at once, and wait for no peer.
  void mark_scratch_as_gone();
  [[noreturn]] static void fail_asleep(std::string_view what);
  [[noreturn]] void fail_as_ended() const;

  /// Eager calls share one place for their long lists, since they are in order. Replays may not be,
  /// so a graph gets copies of its own. Null where `stream` is not being captured.
  [[nodiscard]] const std::byte* keep_for_graph(std::span<const std::byte> list,
                                                Stream stream) const;

  /// Tells the manager what it holds now.
  void count_overhead(bool with_scratch);
  [[nodiscard]] bool stages(const Call& call, const Launch& launch) const;
  [[nodiscard]] std::string describe_call(const Call& call, const Launch& launch) const;
  void run(const Call& call, const Launch& launch, Stream stream);
  void launch_kernels(const Call& call, const Launch& launch, Stream stream);
  void count_refusal(Stream stream);
  [[nodiscard]] bool is_stuck_behind_peers(Stream stream) const;
  void announce_end() const;
  void mark_buffers(const Launch& launch, const Timeline& timeline,
                    const EventPointer& event) const;
  void mark_buffer(const void* pointer, const Timeline& timeline, const EventPointer& event) const;

  std::shared_ptr<ManagerCore> manager_;
  Roster roster_;
  Planner planner_;
  int tuning_section_ = -1;  ///< Its place in the manager's table.
  Settings settings_;
  std::uint64_t id_ = 0;
  std::optional<BlockBudget> budget_;
  std::unique_ptr<Launcher> launcher_;
  SharedMemory workspaces_;
  MemoryPointer own_control_;  ///< On the device, where the workspaces are not.
  Team team_{};
  std::unique_ptr<FifoLayout> fifo_layout_;
  FifoMemory fifos_{};
  std::optional<InternodeLinks> links_;  ///< Where there are several nodes.
  std::shared_ptr<Health> health_;
  std::size_t overhead_ = 0;

  std::atomic<bool> has_scratch_ = false;
  std::atomic<int> lacking_rank_ = -1;  ///< Why it will never have scratch again.
  std::atomic<bool> is_closed_ = false;
  Progress progress_;  ///< As of when it last got or lost its scratch.

  std::function<void()> while_waiting_;  ///< Empty on CUDA.
  bool buffers_sends_;

  std::mutex call_mutex_;
  CallOrder order_;
  Transfers transfers_{*this};
};

/// One over all of a manager's ranks. Collective.
std::shared_ptr<CommunicatorCore> make_communicator(const std::shared_ptr<ManagerCore>& manager,
                                                    const CommunicatorOptions& options,
                                                    const Sizing& sizing);

}  // namespace ub::detail
