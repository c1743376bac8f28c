#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "base/fork.hpp"
#include "base/log.hpp"
#include "base/names.hpp"
#include "base/settings.hpp"
#include "bootstrap/group.hpp"
#include "collectives/tuning_table.hpp"
#include "device/placement.hpp"
#include "manager/manager_failure.hpp"
#include "manager/member_gather.hpp"
#include "manager/offers.hpp"
#include "manager/pause.hpp"
#include "manager/peer_allocations.hpp"
#include "manager/registry.hpp"
#include "manager/share.hpp"
#include "manager/wiring.hpp"
#include "memory/heap.hpp"
#include "memory/saved_regions.hpp"
#include "memory/segment_table.hpp"

namespace ub::detail {

/// The machine that a manager runs on. Tests put a faulty one in its place.
struct Machine {
  std::function<GpuSurvey()> survey = survey_gpus;
  std::function<Driver(const Placement&)> open = [](const Placement& placement) {
    return placement.backend == Backend::cuda ? cuda_driver(placement.ordinal) : host_driver();
  };
  const NcclApi* nccl = nullptr;  ///< Null for the library itself.
};

/// The state behind a UserBuffersManager. Communicators and their queued work share it.
class ManagerCore {
 public:
  ManagerCore(const Bootstrap& bootstrap, const ManagerOptions& options,
              const Machine& machine = {});
  /// A newcomer, which is alone until it has recovered with the others. Local.
  ManagerCore(Blueprint blueprint, const ManagerOptions& options, const Machine& machine = {});

  /// The user's handle is gone. This ends the bootstrap on the user's thread.
  void close() noexcept;

  void reserve(std::size_t bytes);
  Descriptor allocate(std::size_t bytes, Stream stream, const AllocateOptions& options);
  std::shared_ptr<Share> share(const void* pointer);
  void unshare(const std::shared_ptr<Share>& share, Stream stream);
  [[nodiscard]] Usage usage() const;
  [[nodiscard]] std::string describe() const;

  // manager/sleep.cpp has these two, and manager/recovery.cpp the next three.
  void suspend(Contents contents);
  void resume();
  void recover(const Bootstrap& bootstrap, std::optional<std::chrono::milliseconds> timeout);
  [[nodiscard]] Blueprint blueprint() const;
  /// For a newcomer: the first communicator of its blueprint that it has not made yet, and that is
  /// `wanted`. Throws if there is none, or if it has made a later one.
  [[nodiscard]] Blueprint::Communicator next_in_blueprint(
      const std::function<bool(const Blueprint::Communicator&)>& wanted) const;
  [[nodiscard]] bool is_alone() const { return is_alone_; }
  [[nodiscard]] bool is_asleep() const { return is_asleep_; }
  /// Throws if it has failed or is asleep.
  void check_usable() const;

  /// Until the owner dies.
  void add_scratch_owner(std::weak_ptr<ScratchOwner> owner);
  void remove_scratch_owner(const ScratchOwner& owner);

  /// Held through a collective set-up call, to keep another thread's steps out of it.
  [[nodiscard]] std::unique_lock<std::mutex> begin_setup() {
    return std::unique_lock(setup_mutex_);
  }
  [[nodiscard]] Group& group() { return group_; }
  /// For the set-up of some ranks, in which the others take no part. `roster` outlives it.
  [[nodiscard]] Group group_of(const Roster& roster);
  /// The same amount from every rank of this node that is in `group`, mapped and proven.
  /// Collective.
  SharedMemory map_memory(Group& group, const Nodes& nodes, std::size_t bytes);

  /// Where a buffer is in the heap, if it is there. Throws for one that a kernel must not touch.
  [[nodiscard]] std::optional<Location> locate(const void* data, std::size_t bytes, Stream stream,
                                               std::string_view name) const;

  /// Where a range of the heap of a rank of this node is mapped here. Throws if there is no such
  /// range.
  [[nodiscard]] void* peer_address(int peer, std::size_t segment, std::size_t offset,
                                   std::size_t bytes) const;

  void count_staged_call() { staged_calls_.fetch_add(1, std::memory_order_relaxed); }
  void add_overhead(std::size_t bytes) { overhead_ += bytes; }
  void remove_overhead(std::size_t bytes) { overhead_ -= bytes; }

  [[nodiscard]] const Birth& birth() const { return birth_; }
  [[nodiscard]] int rank() const { return group_.rank(); }
  [[nodiscard]] int world_size() const { return group_.size(); }
  /// Alike on all ranks, and in no other group.
  [[nodiscard]] std::uint64_t group_id() const { return group_id_; }
  [[nodiscard]] const Settings& settings() const { return settings_; }
  /// Alike on all ranks. It has no sections where none was asked for.
  [[nodiscard]] const TuningTable& tuning_table() const { return tuning_table_; }
  [[nodiscard]] const Placement& placement() const { return placement_; }
  [[nodiscard]] Log log() const { return {settings_.log, rank()}; }
  [[nodiscard]] const Driver& driver() const { return driver_; }
  [[nodiscard]] Wiring& wiring() const { return *wiring_; }
  [[nodiscard]] PeerLinks& links() const { return wiring_->links(); }
  [[nodiscard]] const Nodes& nodes() const { return wiring_->nodes(); }
  [[nodiscard]] bool is_pinned() const { return wiring_->is_pinned(); }
  [[nodiscard]] Fabric& fabric() const { return wiring_->fabric(); }
  [[nodiscard]] const std::shared_ptr<Heap>& heap() const { return heap_; }
  [[nodiscard]] const std::shared_ptr<ManagerFailure>& failure() const { return failure_; }
  [[nodiscard]] std::shared_ptr<const MemberGather> member_gather() const { return member_gather_; }
  /// Null where nothing can be registered: on the host, without peers, across nodes, and under
  /// the mapping `pinned`.
  [[nodiscard]] const std::shared_ptr<Registry>& registry() const { return registry_; }
  /// Only within set-up, and only where there is a registry.
  [[nodiscard]] PeerAllocations& peer_allocations() const { return *peer_allocations_; }
  /// See Offers. Only where there is a registry. Throws while no peer is mapped. It may run beside
  /// a set-up call.
  bool offer(const KnownAllocationPointer& known, Offers::By by);
  [[nodiscard]] SegmentTable* segment_table() const {
    return reinterpret_cast<SegmentTable*>(table_->data());
  }

 private:
  struct Segment {
    SharedMemory memory;
    std::vector<std::size_t> capacities;  ///< By rank.
  };

  void read_settings(const ManagerOptions& options);
  Wiring::Preferences agree_on_settings(const ManagerOptions& options, bool has_nccl_bootstrap);
  void open_device(const Machine& machine);
  void make_registry();
  /// Local. It gives the roll call, which the group may use once all ranks are listening.
  std::shared_ptr<Attendance> listen();
  void open_offers();
  void close_offers();
  void record_segment(std::size_t number, const Segment& segment);
  [[nodiscard]] std::vector<std::shared_ptr<ScratchOwner>> scratch_owners() const;

  /// Lets go of memory, and keeps its addresses. With all of it the manager is asleep.
  void vacate(Pause& pause, Whose whose);
  /// Collective. Undoes that, once the ranks have agreed on the owners.
  void wake(Pause& pause, bool is_recovery);
  void commit_heap();

  void leave_group(Pause& pause, const Error& why);
  /// Gives the newcomers, and in `arrived` the id of every rank's manager.
  RankSet meet_again(Pause& pause, std::vector<std::uint64_t>& arrived);
  /// Collective. Throws if a rank has come back after it was replaced.
  void refuse_replaced_ranks(const std::vector<std::uint64_t>& arrived);

  Birth birth_;
  Group group_;
  std::uint64_t group_id_ = 0;
  std::vector<std::uint64_t> manager_ids_;  ///< By rank. A newcomer has another one.
  std::set<std::uint64_t> replaced_ids_;
  Settings settings_;
  TuningTable tuning_table_;
  Placement placement_;
  Driver driver_;
  std::unique_ptr<Wiring> wiring_;
  std::shared_ptr<Heap> heap_;
  MemoryPointer table_;
  std::shared_ptr<ManagerFailure> failure_;
  std::shared_ptr<MemberGather> member_gather_;
  std::shared_ptr<Registry> registry_;
  std::unique_ptr<PeerAllocations> peer_allocations_;
  std::mutex offers_mutex_;
  std::unique_ptr<Offers> offers_;

  std::mutex setup_mutex_;
  std::vector<Segment> segments_;
  std::set<std::shared_ptr<Share>> shares_;
  std::atomic<bool> is_asleep_ = false;
  SavedRegions saved_regions_;  ///< While it is asleep.
  std::atomic<bool> is_alone_ = false;
  Blueprint blueprint_;  ///< That of a newcomer.

  mutable std::mutex owners_mutex_;
  std::vector<std::weak_ptr<ScratchOwner>> scratch_owners_;

  std::atomic<std::size_t> overhead_ = 0;
  std::atomic<std::uint64_t> staged_calls_ = 0;
};

/// Collective. Has the peers map again what this rank has registered and still has.
void renew_registrations(ManagerCore& manager);

}  // namespace ub::detail
