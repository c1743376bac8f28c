#include "adapters/nccl/sleep.hpp"

#include <algorithm>
#include <thread>

#include "adapters/nccl/context.hpp"
#include "adapters/nccl/group.hpp"
#include "adapters/nccl/nccl.hpp"
#include "adapters/nccl/set_up.hpp"
#include "base/fail.hpp"
#include "base/identity.hpp"

namespace ub::detail::stand_in {
namespace {

/// Ranks must make a manager's set-up calls in one order. Communicators that share the manager have
/// none if they sleep in one group, in non-blocking mode or on several threads. So the ranks try
/// until all of them hold the manager for the same communicator.
std::unique_lock<std::mutex> hold_manager(const Entry& entry, Carrier& carrier) {
  const Meeting::Limit limit{carrier.timeout, [&] { entry.check_not_ended(); }};
  carrier.meeting->gather(0, limit);  // No rank holds the manager while it waits for a late one.
  for (std::uint64_t spread = 500;; spread = std::min<std::uint64_t>(2 * spread, 100'000)) {
    std::unique_lock turn(carrier.family->setting_up, std::try_to_lock);
    if (std::ranges::count(carrier.meeting->gather(turn ? 1 : 0, limit), 0) == 0) return turn;
    turn = {};
    std::this_thread::sleep_for(std::chrono::microseconds(random_word() % spread));
  }
}

/// NCCL does its part when the group ends, and the library's follows if that has succeeded.
Result change_sleep(ncclComm* comm, const std::function<Result()>& call,
                    void (Batch::*add)(const EntryPointer&, const std::shared_ptr<Carrier>&)) {
  return guarded([&] {
    return in_group([&](Batch& batch) {
      const EntryPointer entry = find_entry(comm);
      if (entry) entry->check_no_job();
      const auto carrier = entry ? entry->carrier() : nullptr;
      // NCCL would wait for ever for a rank that is lost.
      if (const auto failure = carrier ? entry->lasting_failure() : std::nullopt)
        throw Failure(*failure);
      const Result result = keeping_context(call);
      if (carrier && !is_error(result)) (batch.*add)(entry, carrier);
      return result;
    });
  });
}

}  // namespace

void suspend(Entry& entry, Carrier& carrier) {
  entry.set_sleep(Sleep::suspended);
  const EndsWith ends_with(entry);
  const auto turn = hold_manager(entry, carrier);
  try {
    carrier.communicator.suspend();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::invalid_state && error.code() != ErrorCode::unsupported) throw;
    // All ranks have declined, as for a buffered send. NCCL is suspended, and the program can go
    // on.
    warn(carrier.communicator.rank(),
         fmt::format("a suspended NCCL communicator keeps its scratch: {}", error.what()));
  }
}

void resume(Entry& entry, Carrier& carrier) {
  entry.set_sleep(Sleep::only_nccl_resumed);
  const EndsWith ends_with(entry);
  const auto turn = hold_manager(entry, carrier);
  carrier.communicator.resume();
  entry.set_sleep(Sleep::awake);
}

void fail_suspended() {
  fail(ErrorCode::invalid_state, "the communicator is suspended; call ncclCommResume first");
}

Result ub_ncclCommSuspend(ncclComm* comm, int flags) {
  const auto call = [&] { return nccl().CommSuspend(comm, flags); };
  if ((flags & suspend_memory) == 0) return guarded([&] { return keeping_context(call); });
  const auto call_unless_repeated = [&] {
    // To the program it is still suspended, which NCCL cannot know.
    const EntryPointer entry = find_entry(comm);
    if (entry && entry->sleep() == Sleep::only_nccl_resumed) fail_suspended();
    return call();
  };
  return change_sleep(comm, call_unless_repeated, &Batch::add_suspend);
}

Result ub_ncclCommResume(ncclComm* comm) {
  const auto call = [&] {
    // The program tries again after the library has found no memory, and NCCL would refuse that.
    const EntryPointer entry = find_entry(comm);
    if (entry && entry->sleep() == Sleep::only_nccl_resumed) return Result::success;
    return nccl().CommResume(comm);
  };
  return change_sleep(comm, call, &Batch::add_resume);
}

}  // namespace ub::detail::stand_in
