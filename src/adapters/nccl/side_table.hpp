#pragma once

// The program holds NCCL's own handles, since those travel between libraries and NCCL's device API
// reads through them. What the stand-in knows of each communicator is in a table beside them.

#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <vector>

#include "adapters/nccl/carrier.hpp"
#include "adapters/nccl/errors.hpp"
#include "adapters/nccl/registrations.hpp"
#include "adapters/nccl/tally.hpp"

namespace ub::detail::stand_in {

/// Where a carried communicator is between ncclCommSuspend and ncclCommResume.
enum class Sleep { awake, suspended, only_nccl_resumed };

/// The stand-in's state for one rank of an NCCL communicator. It is thread-safe.
class Entry : public std::enable_shared_from_this<Entry> {
 public:
  /// `name` is alike on all ranks of the communicator, and differs from that of others.
  Entry(ncclComm* comm, std::uint64_t name, bool mixes_graphs)
      : comm_(comm), name_(name), mixes_graphs_(mixes_graphs) {}

  [[nodiscard]] ncclComm* comm() const { return comm_; }
  [[nodiscard]] std::uint64_t name() const { return name_; }
  /// Whether its config leaves it to NCCL to order a graph's replays with other calls.
  [[nodiscard]] bool mixes_graphs() const { return mixes_graphs_; }
  /// Every rank makes each split, so all count alike.
  std::uint64_t count_split() { return ++splits_; }
  /// Where NCCL may write a child's handle, up to the end of this communicator.
  ncclComm** place_for_child();

  /// Null where the communicator's calls go to NCCL. `verdict` then says why.
  [[nodiscard]] std::shared_ptr<Carrier> carrier() const;
  [[nodiscard]] Verdict verdict() const { return verdict_; }
  void carry_by(std::shared_ptr<Carrier> carrier);
  /// Gives the carrier that it had. Dropping that may call CUDA.
  std::shared_ptr<Carrier> forward_all(Verdict why);

  [[nodiscard]] Sleep sleep() const { return sleep_; }
  void set_sleep(Sleep sleep) { sleep_ = sleep; }

  /// The ops that ncclRedOpCreatePreMulSum has made. The program may destroy one while a call with
  /// it is still held back. So NCCL destroys it only when the last result of `find_op` is gone too.
  void add_op(int op);
  bool remove_op(int op);
  [[nodiscard]] std::shared_ptr<void> find_op(int op) const;

  Registrations& registrations() { return registrations_; }

  /// A *job* is work that a call in non-blocking mode has left to a thread of ours.
  void begin_job() { ++jobs_; }
  void end_job() { --jobs_; }
  [[nodiscard]] bool has_job() const { return jobs_ != 0; }
  /// Throws what NCCL does for a communicator that is used while it is in progress.
  void check_no_job() const;

  /// The communicator's error, if any. That of a replay while it is suspended ends when it resumes.
  std::optional<Failure> failure();
  /// Only an error that it has had for good.
  std::optional<Failure> lasting_failure();
  void fail(const Failure& failure);
  void clear_failure();

  /// While the result lives, NCCL's handle is not given to NCCL to end. Throws if it has been.
  [[nodiscard]] std::shared_lock<std::shared_mutex> pin();
  /// Throws once `end` has begun. For waits.
  void check_not_ended() const;
  /// Returns once no thread of ours can use NCCL's handle any more.
  void end();

 private:
  ncclComm* comm_;
  std::uint64_t name_;
  bool mixes_graphs_;
  std::atomic<std::uint64_t> splits_ = 0;
  std::atomic<Verdict> verdict_ = Verdict::set_up_failed;
  std::atomic<Sleep> sleep_ = Sleep::awake;
  std::atomic<int> jobs_ = 0;
  std::atomic<bool> has_ended_ = false;
  std::shared_mutex pins_;
  Registrations registrations_;

  mutable std::mutex mutex_;
  std::shared_ptr<Carrier> carrier_;
  std::map<int, std::shared_ptr<void>> ops_;
  std::list<ncclComm*> children_;
  std::optional<Failure> failure_;
};

using EntryPointer = std::shared_ptr<Entry>;

/// Null for a handle that the stand-in has not seen being made.
EntryPointer find_entry(ncclComm* comm);
void add_entry(EntryPointer entry);
std::vector<EntryPointer> all_entries();
/// Ends the entry and takes it from the table. NCCL may hand the same handle out again, so this
/// comes before NCCL ends the communicator.
void forget(Entry& entry);

}  // namespace ub::detail::stand_in
