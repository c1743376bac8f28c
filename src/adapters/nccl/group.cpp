#include "adapters/nccl/group.hpp"

#include <optional>
#include <utility>

#include "adapters/nccl/context.hpp"
#include "adapters/nccl/nccl.hpp"

namespace ub::detail::stand_in {
namespace {

struct OpenGroup {
  int depth = 0;
  bool is_the_programs = true;  ///< Else the stand-in has opened it around one call.
  Batch batch;
  std::optional<Failure> failure;  ///< Of a call that the stand-in has rejected.
};

// A pointer, since a thread's objects are destroyed before the handlers that end communicators at
// exit have run.
thread_local OpenGroup* open_group = nullptr;

/// Takes the group if this end is the outermost.
std::unique_ptr<OpenGroup> leave_group() {
  if (open_group == nullptr || --open_group->depth != 0) return nullptr;
  return std::unique_ptr<OpenGroup>(std::exchange(open_group, nullptr));
}

/// Ends NCCL's group so that it has no effect. An invalid call is the only way to ask for that.
Result drop_group(const OpenGroup& group) {
  if (group.is_the_programs) nccl().AllReduce(nullptr, nullptr, 0, 0, 0, nullptr, nullptr);
  nccl().GroupEnd();
  return report(*group.failure);  // NOLINT(bugprone-unchecked-optional-access)
}

}  // namespace

bool is_in_group() { return open_group != nullptr; }

Result in_group(const std::function<Result(Batch&)>& work) {
  if (const Result started = ub_ncclGroupStart(); is_error(started)) return started;
  const bool is_outermost = open_group->depth == 1;
  open_group->is_the_programs = !is_outermost;
  Result result{};
  try {
    result = work(open_group->batch);
  } catch (...) {
    const Failure failure = current_failure();
    if (!open_group->failure) open_group->failure = failure;
    result = report(failure);
  }
  const Result ended = ub_ncclGroupEnd();
  return is_outermost && !is_error(result) ? ended : result;
}

Result ub_ncclGroupStart() {
  return guarded([] {
    if (open_group == nullptr) open_group = new OpenGroup;
    ++open_group->depth;
    return nccl().GroupStart();
  });
}

Result ub_ncclGroupEnd() {
  return guarded([] {
    const auto group = leave_group();
    if (!group) return nccl().GroupEnd();
    try {
      if (!group->failure) group->batch.prepare();
    } catch (const Error&) {
      group->failure = current_failure();
    }
    if (group->failure) return drop_group(*group);
    return Batch::run(std::move(group->batch), keeping_context(nccl().GroupEnd));
  });
}

Result ub_ncclGroupSimulateEnd(void* estimate) {
  return guarded([&] {
    const auto group = leave_group();
    if (group && group->failure) return drop_group(*group);
    if (group) group->batch.forward_all();
    return nccl().GroupSimulateEnd(estimate);
  });
}

}  // namespace ub::detail::stand_in
