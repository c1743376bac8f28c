#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "adapters/nccl/call.hpp"

namespace ub::detail::stand_in {

/// What the stand-in has to do when a group ends, after NCCL has done its part.
///
/// A communicator's collectives run in the order of the calls, whether they are carried or
/// forwarded, and then its sends and receives run together. As in NCCL, its calls follow all of
/// their streams, and all of those follow the calls. Communicators take their turns in the order of
/// their names, since NCCL lets ranks list them in any order.
class Batch {
 public:
  /// Holds a call back.
  void hold(const EntryPointer& entry, const std::shared_ptr<Carrier>& carrier, Call call,
            Verdict verdict);
  /// Comes before a call on `stream` goes into NCCL's open group, and so runs ahead of the calls
  /// that are held back. `entry` may be null.
  void let_pass(const EntryPointer& entry, Stream stream);
  /// Work that follows a call which NCCL has been given, and may wait for other ranks. The tasks of
  /// one handle run in order. Each handle's get a thread, since this thread may drive several
  /// ranks. A task runs in the context that is current now.
  void add_task(const EntryPointer& entry, std::function<void()> task);
  /// As in NCCL, a communicator is suspended before it is resumed, and both precede its calls.
  void add_suspend(const EntryPointer& entry, const std::shared_ptr<Carrier>& carrier);
  void add_resume(const EntryPointer& entry, const std::shared_ptr<Carrier>& carrier);

  /// Comes before NCCL's group ends. Throws if a call would meet a suspended communicator, or if a
  /// stream can take no work.
  void prepare();

  /// Gives all calls to NCCL, which is about to simulate the group.
  void forward_all();

  /// `result` is that of NCCL's ncclGroupEnd. While NCCL is in progress, so is the batch: a thread
  /// of its own then finishes it, and its communicators have a job until that is done.
  static Result run(Batch batch, Result result);

 private:
  struct Held {
    Call call;
    bool is_carried;
  };

  /// One communicator's part.
  struct Queue {
    EntryPointer entry;
    std::shared_ptr<Carrier> carrier{};
    std::vector<std::function<void()>> tasks{};
    std::deque<Held> collectives{};
    std::vector<Call> messages{};
    std::vector<Stream> with_nccl{};  ///< The streams that NCCL has just been given calls on.
    std::vector<Stream> streams{};    ///< Of all its calls, each once.
    bool has_begun = false;
    bool suspends = false;
    bool resumes = false;

    [[nodiscard]] bool has_calls() const { return !collectives.empty() || !messages.empty(); }
    void add_stream(Stream stream);
    /// Each stream waits for the calls so far, and the next call for every stream.
    void join_streams();
    /// Joins the streams, unless that has been done before the first call.
    void begin();
    /// Runs the next collective if that is carried, and gives whether it was.
    bool carry_one();
    /// Runs the calls up to the next forwarded one.
    void carry_some();
  };

  Queue& queue_of(const EntryPointer& entry);
  [[nodiscard]] bool has_work() const;
  /// Gives `in_progress` where it would have to wait for NCCL, unless it `is_job`.
  Result advance(Result result, bool is_job);
  void run_tasks();
  void carry_some();
  /// Gives NCCL the calls up to the next carried ones, in one group.
  Result forward_some(bool is_job);
  void run_as_job();
  /// Ranks whose peers have gone ahead with these calls must not pair them with later ones.
  void abandon(const Failure& failure);

  std::vector<Queue> queues_;                ///< In the order of their names.
  std::vector<std::shared_ptr<void>> kept_;  ///< The configs and ops of the held calls.
};

/// Returns once NCCL is no longer in progress on this communicator. Throws if it has failed.
void await_nccl(Entry& entry);

}  // namespace ub::detail::stand_in
