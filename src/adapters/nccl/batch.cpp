#include "adapters/nccl/batch.hpp"

#include <algorithm>
#include <map>
#include <thread>
#include <utility>

#include "adapters/nccl/context.hpp"
#include "adapters/nccl/nccl.hpp"
#include "adapters/nccl/sleep.hpp"
#include "base/thread.hpp"
#include "bootstrap/threads.hpp"

namespace ub::detail::stand_in {
namespace {

void run_side_by_side(std::size_t count, const std::function<void(std::size_t)>& work) {
  if (count == 1) return work(0);
  if (count != 0) run_together(count, work);
}

}  // namespace

void await_nccl(Entry& entry) {
  for (Result state{};; std::this_thread::sleep_for(std::chrono::microseconds(100))) {
    const auto pin = entry.pin();
    check(nccl().CommGetAsyncError(entry.comm(), &state));
    if (check(state) == Result::success) return;
  }
}

Batch::Queue& Batch::queue_of(const EntryPointer& entry) {
  const auto found = std::ranges::find(queues_, entry, &Queue::entry);
  if (found != queues_.end()) return *found;
  const auto name_of = [](const Queue& queue) { return queue.entry->name(); };
  return *queues_.insert(std::ranges::upper_bound(queues_, entry->name(), {}, name_of),
                         Queue{entry});
}

void Batch::hold(const EntryPointer& entry, const std::shared_ptr<Carrier>& carrier, Call call,
                 Verdict verdict) {
  Queue& queue = queue_of(entry);
  queue.carrier = carrier;
  queue.add_stream(call.stream);
  if (call.is_message()) return queue.messages.push_back(call);
  if (verdict != Verdict::carried)
    kept_.insert(kept_.end(), {keep_config(call), entry->find_op(call.op)});
  queue.collectives.push_back({call, verdict == Verdict::carried});
}

void Batch::let_pass(const EntryPointer& entry, Stream stream) {
  if (!entry) return;
  Queue& queue = queue_of(entry);
  if (!queue.carrier) queue.carrier = entry->carrier();
  if (!queue.carrier) return;
  queue.add_stream(stream);
  queue.with_nccl.push_back(stream);
}

void Batch::add_task(const EntryPointer& entry, std::function<void()> task) {
  queue_of(entry).tasks.emplace_back([task = std::move(task), context = current_context()] {
    const ContextScope scope(context);
    task();
  });
}

void Batch::add_suspend(const EntryPointer& entry, const std::shared_ptr<Carrier>& carrier) {
  add_task(entry, [=] { suspend(*entry, *carrier); });
  Queue& queue = queue_of(entry);
  std::ranges::rotate(queue.tasks, queue.tasks.end() - 1);  // A resume may be there already.
  queue.suspends = true;
}

void Batch::add_resume(const EntryPointer& entry, const std::shared_ptr<Carrier>& carrier) {
  add_task(entry, [=] { resume(*entry, *carrier); });
  queue_of(entry).resumes = true;
}

void Batch::prepare() {
  for (const Queue& queue : queues_) {
    const bool is_awake =
        queue.resumes || (!queue.suspends && queue.entry->sleep() == Sleep::awake);
    if (!is_awake && (queue.has_calls() || !queue.with_nccl.empty())) fail_suspended();
  }
  for (Queue& queue : queues_) {
    // A suspended communicator has no earlier calls to wait for, and begins once it has resumed.
    if (!queue.carrier || queue.entry->sleep() != Sleep::awake) continue;
    queue.begin();
    // NCCL's launches follow our earlier calls. `carry_one` puts our later calls after them.
    for (const Stream stream : queue.with_nccl) queue.carrier->take_turn(stream);
  }
}

bool Batch::has_work() const {
  return std::ranges::any_of(queues_, [](const Queue& queue) {
    return queue.has_calls() || !queue.with_nccl.empty() || !queue.tasks.empty();
  });
}

void Batch::forward_all() {
  // NCCL's group remembers an error, and ends with it.
  for (const Queue& queue : queues_) {
    for (const Held& held : queue.collectives) forward(held.call);
    for (const Call& call : queue.messages) forward(call);
  }
}

Result Batch::run(Batch batch, Result result) {
  if (is_error(result) || !batch.has_work()) return result;
  if (batch.advance(result, false) == Result::success) return Result::success;

  const auto job = std::make_shared<Batch>(std::move(batch));
  for (const Queue& queue : job->queues_) queue.entry->begin_job();
  try {
    start_thread([job, context = current_context()] {
      const ContextScope scope(context);
      job->run_as_job();
    }).detach();
  } catch (const Error&) {
    job->run_as_job();
  }
  return Result::in_progress;
}

void Batch::run_as_job() {
  try {
    advance(Result::in_progress, true);
  } catch (...) {
    const Failure failure = current_failure();
    for (const Queue& queue : queues_) queue.entry->fail(failure);
  }
  // The program may end these communicators as soon as it sees that the job is done.
  kept_.clear();
  for (Queue& queue : queues_) queue = {queue.entry};
  for (const Queue& queue : queues_) queue.entry->end_job();
}

Result Batch::advance(Result result, bool is_job) {
  try {
    for (;; result = forward_some(is_job)) {
      if (result == Result::in_progress) {
        if (!is_job) return result;
        for (const Queue& queue : queues_) await_nccl(*queue.entry);
      }
      run_tasks();
      carry_some();
      if (!has_work()) return Result::success;
    }
  } catch (...) {
    abandon(current_failure());
    throw;
  }
}

void Batch::run_tasks() {
  std::vector<std::vector<std::function<void()>>> lists;
  for (Queue& queue : queues_) {
    if (!queue.tasks.empty()) lists.push_back(std::exchange(queue.tasks, {}));
  }
  run_side_by_side(lists.size(), [&](std::size_t index) {
    for (const auto& task : lists[index]) task();
  });
}

void Batch::Queue::add_stream(Stream stream) {
  if (std::ranges::count(streams, stream) == 0) streams.push_back(stream);
}

void Batch::Queue::join_streams() {
  if (streams.size() < 2) return;
  for (const Stream stream : streams) carrier->take_turn(stream);
}

void Batch::Queue::begin() {
  if (!std::exchange(has_begun, true)) join_streams();
}

bool Batch::Queue::carry_one() {
  begin();
  for (const Stream stream : std::exchange(with_nccl, {})) carrier->take_turn(stream);
  if (collectives.empty() || !collectives.front().is_carried) return false;
  carry(collectives.front().call, *carrier);
  collectives.pop_front();
  return true;
}

void Batch::Queue::carry_some() {
  while (carry_one()) {
  }
  for (const Held& held : collectives) {
    if (held.is_carried) break;
    announce(held.call, *carrier);
  }
  if (!collectives.empty()) return;
  if (!messages.empty()) carry_messages(messages, *carrier);
  messages.clear();
  join_streams();
  streams.clear();
}

void Batch::carry_some() {
  std::map<std::uint64_t, std::vector<Queue*>> by_name;
  std::map<std::pair<int, CUstream_st*>, std::vector<Queue*>> by_stream;
  for (Queue& queue : queues_) {
    if (!queue.carrier) continue;
    if (!queue.has_calls() || queue.carrier->family->manager.backend() == Backend::cuda) {
      by_name[queue.entry->name()].push_back(&queue);
    } else {
      const Call& first = queue.messages.empty() ? queue.collectives[0].call : queue.messages[0];
      by_stream[{queue.carrier->device, first.stream}].push_back(&queue);
    }
  }
  // The ranks of a communicator take turns. A launch blocks once a GPU's queue is full, and that
  // queue cannot drain before the other ranks' kernels are launched.
  for (const auto& [name, ranks] : by_name) {
    while (std::ranges::count_if(ranks, &Queue::carry_one) != 0) {
    }
    for (Queue* queue : ranks) queue->carry_some();
  }
  // On the host a call returns only when it is done, so a thread plays each GPU's stream.
  run_side_by_side(by_stream.size(), [&](std::size_t index) {
    for (Queue* queue : std::next(by_stream.begin(), static_cast<int>(index))->second)
      queue->carry_some();
  });
}

Result Batch::forward_some(bool is_job) {
  std::vector<std::shared_lock<std::shared_mutex>> pins;
  pins.reserve(queues_.size());
  for (const Queue& queue : queues_) pins.push_back(queue.entry->pin());
  check(nccl().GroupStart());
  for (Queue& queue : queues_) {
    for (auto& held = queue.collectives; !held.empty() && !held[0].is_carried; held.pop_front()) {
      forward(held[0].call);  // NCCL's group remembers an error, and ends with it.
      queue.with_nccl.emplace_back(held[0].call.stream);
    }
  }
  // In blocking mode NCCL may wait here, and an abort from another thread has to reach it.
  if (!is_job) pins.clear();
  return check(keeping_context(nccl().GroupEnd));
}

void Batch::abandon(const Failure& failure) {
  for (Queue& queue : queues_) {
    // One that has failed already keeps its first cause.
    if (queue.carrier && !queue.entry->failure() && queue.has_calls())
      queue.carrier->communicator.abort(failure.what());
  }
}

}  // namespace ub::detail::stand_in
