#include "adapters/nccl/abort.hpp"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <functional>
#include <future>
#include <string>
#include <utility>

#include "adapters/nccl/context.hpp"
#include "adapters/nccl/group.hpp"
#include "adapters/nccl/nccl.hpp"
#include "base/fork.hpp"
#include "base/thread.hpp"

namespace ub::detail::stand_in {
namespace {

using namespace std::chrono_literals;

// How long a caller waits. Each of these includes the one before.
constexpr auto patience_to_ask = 500ms;
constexpr auto patience_to_interrupt = 750ms;
constexpr auto patience_to_abort = 1250ms;

/// The steps that are on threads of their own.
struct Steps {
  std::mutex mutex;
  std::condition_variable changed;
  int running = 0;

  void count(int change) {
    const std::scoped_lock lock(mutex);
    running += change;
    changed.notify_all();
  }

  bool end_within(std::chrono::milliseconds limit) {
    std::unique_lock lock(mutex);
    return changed.wait_for(lock, limit, [&] { return running == 0; });
  }
};

/// CUDA and NCCL must not be torn down under a step, and a kernel may be holding that step up.
void end_steps_at_exit() {
  guarded([] {
    auto& steps = per_process<Steps>();
    if (steps.end_within(1s)) return Result::success;
    for (const EntryPointer& entry : all_entries()) interrupt(*entry, "its process is exiting");
    steps.end_within(5s);
    return Result::success;
  });
}

/// What `work` holds is dropped on its thread too, before the result is ready.
template <class Value>
std::future<Value> start_step(std::function<Value()> work) {
  [[maybe_unused]] static const int registered = std::atexit(end_steps_at_exit);
  auto& steps = per_process<Steps>();
  const auto step = std::make_shared<std::packaged_task<Value()>>(
      [work = std::move(work)]() mutable { return std::exchange(work, nullptr)(); });
  std::future<Value> result = step->get_future();
  steps.count(1);
  try {
    // On a thread without a context, NCCL would make one on GPU 0.
    start_thread([&steps, step, context = current_context()] {
      const ContextScope scope(context);
      ignore_captures();
      (*step)();
      steps.count(-1);
    }).detach();
  } catch (const Error&) {
    keeping_context([&] { (*step)(); });
    steps.count(-1);
  }
  return result;
}

/// If CUDA gives no answer, it is waiting for a kernel, which may well be this communicator's.
bool may_be_in_use(const std::shared_ptr<Carrier>& carrier) {
  auto answer = start_step<Backlog>([carrier] { return carrier->communicator.backlog(); });
  if (answer.wait_for(patience_to_ask) != std::future_status::ready) return true;
  const Backlog backlog = answer.get();
  return backlog.has_calls || backlog.has_graphs;
}

bool is_any_carried() {
  return std::ranges::any_of(all_entries(),
                             [](auto& entry) { return entry->carrier() != nullptr; });
}

}  // namespace

// The library's abort fails all communicators that share the heap, and many programs abort an idle
// communicator only to free it. So that one is just destroyed, which tells a peer that waits for it
// too. The library's abort ends the kernels before its first call to CUDA.
void interrupt(Entry& entry, std::string_view reason) {
  if (auto carrier = entry.forward_all(Verdict::ended)) {
    start_step<void>([carrier = std::move(carrier), has_job = entry.has_job(),
                      reason = std::string(reason)] {
      if (has_job || may_be_in_use(carrier)) carrier->communicator.abort(reason);
    }).wait_for(patience_to_interrupt);
  }
  entry.clear_failure();  // After a revoke or shrink, the program waits for success.
}

Result abort_communicator(ncclComm* comm, EntryPointer entry) {
  const auto deadline = std::chrono::steady_clock::now() + patience_to_abort;
  if (entry) {
    interrupt(*entry, "it called ncclCommAbort");
    forget(*entry);
  }
  // NCCL may write to the entry until it has aborted.
  auto abort = [comm, entry = std::move(entry)]() mutable {
    const Result aborted = keeping_context([&] { return nccl().CommAbort(comm); });
    entry.reset();
    finish_freeing();
    return aborted;
  };
  // A group belongs to its thread, and NCCL frees nothing before the group's end.
  if (is_in_group()) return abort();

  auto result = start_step<Result>(std::move(abort));
  // Where no carried call can be the cause, the wait is NCCL's own, and the program expects it.
  if (is_any_carried() && result.wait_until(deadline) != std::future_status::ready)
    return Result::success;
  const Result aborted = result.get();
  finish_aborts();
  return aborted;
}

void finish_aborts() {
  if (!is_any_carried()) per_process<Steps>().end_within(500ms);
}

}  // namespace ub::detail::stand_in
