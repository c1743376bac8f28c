// NCCL's functions that make and end communicators, and that ask for their errors.

#include <algorithm>
#include <array>
#include <thread>
#include <vector>

#include "adapters/nccl/abort.hpp"
#include "adapters/nccl/context.hpp"
#include "adapters/nccl/group.hpp"
#include "adapters/nccl/nccl.hpp"
#include "adapters/nccl/set_up.hpp"
#include "base/hash.hpp"
#include "base/identity.hpp"
#include "base/limits.hpp"

namespace ub::detail::stand_in {
namespace {

std::uint64_t name_from(std::span<const std::uint64_t> parts) {
  return stable_hash(std::as_bytes(parts));
}

/// The size is part of it, since all communicators have one id under NCCL_COMM_ID.
std::uint64_t name_from(const UniqueId& id, int size) {
  return name_from(
      std::array<std::uint64_t, 2>{stable_hash(id.bytes), static_cast<std::uint64_t>(size)});
}

/// `config` is an ncclConfig_t, or null. Its mode 0 promises no graphs, and its mode 1 only one.
bool mixes_graphs(const void* config) {
  const auto* given = static_cast<const CommConfig*>(config);
  if (given == nullptr || given->size < sizeof(CommConfig)) return true;
  return given->graph_usage_mode != 0 && given->graph_usage_mode != 1;
}

/// NCCL writes the handles at once, and connects the ranks when the group ends.
Result initialize(std::span<ncclComm*> comms, std::uint64_t name, const void* config,
                  const std::function<Result()>& call) {
  return in_group([&](Batch& batch) {
    std::vector<std::shared_ptr<Meeting>> meetings(comms.size());
    for (auto& meeting : meetings) meeting = std::make_shared<Meeting>(name);
    const Result result = keeping_context(call);
    for (std::size_t index = 0; index < comms.size() && !is_error(result); ++index) {
      if (comms[index] == nullptr) continue;  // ncclCommInitAll leaves its error to the group.
      const auto entry = std::make_shared<Entry>(comms[index], name, mixes_graphs(config));
      add_entry(entry);
      batch.add_task(entry, [entry, meeting = meetings[index]] { set_up(*entry, meeting); });
    }
    return result;
  });
}

std::span<ncclComm*> handles_at(ncclComm** comms, int count) {
  return {comms, comms == nullptr ? 0 : static_cast<std::size_t>(std::max(count, 0))};
}

/// NCCL writes a child's handle only when it is done, and in non-blocking mode that is the
/// program's sign to use it. So NCCL gets a place of ours, and the program the handle after set-up.
Result derive(const Origin& origin, ncclComm** child, std::uint64_t name, const void* config,
              const std::function<Result(ncclComm**)>& call) {
  const EntryPointer& parent = origin.parent;
  return in_group([&](Batch& batch) {
    const auto meeting = std::make_shared<Meeting>(name);
    ncclComm** made = parent->place_for_child();
    const Result result = call(made);
    *child = nullptr;
    if (is_error(result)) return result;
    const bool mixes = config == nullptr ? parent->mixes_graphs() : mixes_graphs(config);
    batch.add_task(parent, [=] {
      const auto entry = std::make_shared<Entry>(*made, name, mixes);
      add_entry(entry);
      const auto hand_over = [&] { std::atomic_ref(*child).store(entry->comm()); };
      try {
        await_nccl(*entry);
        set_up(*entry, meeting, origin);
      } catch (...) {
        hand_over();  // The program has to abort it.
        throw;
      }
      hand_over();
    });
    return result;
  });
}

/// Waits for the carried calls that are queued, and carries no more. A lost peer or an abort ends
/// the wait.
void flush(Entry& entry) {
  const auto carrier = entry.carrier();
  while (carrier && carrier->communicator.backlog().has_calls)
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  entry.failure();  // If the last call has failed, this is the last chance to learn of it.
  entry.forward_all(Verdict::ended);
}

}  // namespace

Result ub_ncclCommInitRank(ncclComm** comm, int size, UniqueId id, int rank) {
  return initialize(handles_at(comm, 1), name_from(id, size), nullptr,
                    [&] { return nccl().CommInitRank(comm, size, id, rank); });
}

Result ub_ncclCommInitRankConfig(ncclComm** comm, int size, UniqueId id, int rank, void* config) {
  return initialize(handles_at(comm, 1), name_from(id, size), config,
                    [&] { return nccl().CommInitRankConfig(comm, size, id, rank, config); });
}

Result ub_ncclCommInitRankScalable(ncclComm** comm, int size, int rank, int id_count, UniqueId* ids,
                                   void* config) {
  const auto call = [&] {
    return nccl().CommInitRankScalable(comm, size, rank, id_count, ids, config);
  };
  if (ids == nullptr || id_count < 1) return call();
  return initialize(handles_at(comm, 1), name_from(ids[0], size), config, call);
}

Result ub_ncclCommInitAll(ncclComm** comms, int size, const int* devices) {
  return guarded([&] {
    return initialize(handles_at(comms, size), random_word(), nullptr,
                      [&] { return nccl().CommInitAll(comms, size, devices); });
  });
}

Result ub_ncclCommSplit(ncclComm* comm, int color, int key, ncclComm** child, void* config) {
  return guarded([&] {
    const auto call = [&](ncclComm** to) {
      return keeping_context([&] { return nccl().CommSplit(comm, color, key, to, config); });
    };
    const EntryPointer parent = find_entry(comm);
    if (!parent || child == nullptr) return call(child);
    parent->check_no_job();
    const std::array parts{parent->name(), parent->count_split(),
                           static_cast<std::uint64_t>(color)};
    if (color == no_color) return call(child);
    return derive({parent, parent->carrier()}, child, name_from(parts), config, call);
  });
}

Result ub_ncclCommShrink(ncclComm* comm, int* excluded, int count, ncclComm** child, void* config,
                         int flags) {
  return guarded([&] {
    const auto call = [&](ncclComm** to) {
      return keeping_context(
          [&] { return nccl().CommShrink(comm, excluded, count, to, config, flags); });
    };
    const EntryPointer parent = find_entry(comm);
    if (!parent || child == nullptr || excluded == nullptr || count < 1) return call(child);
    if ((flags & shrink_abort) != 0) interrupt(*parent, "it called ncclCommShrink");
    // The excluded ranks make no call, so a shrink cannot be counted as a split is.
    std::vector<std::uint64_t> parts(excluded, excluded + count);
    std::ranges::sort(parts);
    parts.push_back(parent->name());
    // The child has to outlive a failure of its parent, so it shares no heap with that.
    return derive({parent, nullptr}, child, name_from(parts), config, call);
  });
}

Result ub_ncclCommFinalize(ncclComm* comm) {
  return guarded([&] {
    const EntryPointer entry = find_entry(comm);
    if (entry) entry->check_no_job();
    const ContextScope kept;
    if (!entry || !entry->carrier()) return nccl().CommFinalize(comm);
    return in_group([&](Batch& batch) {
      const Result result = nccl().CommFinalize(comm);
      if (is_error(result)) return result;
      batch.add_task(entry, [entry] { flush(*entry); });
      return result;
    });
  });
}

Result ub_ncclCommDestroy(ncclComm* comm) {
  return guarded([&] {
    if (const EntryPointer entry = find_entry(comm)) {
      entry->check_no_job();
      forget(*entry);
      flush(*entry);
    }
    finish_freeing();  // Many programs go on to cudaDeviceReset.
    const Result result = keeping_context([&] { return nccl().CommDestroy(comm); });
    finish_aborts();
    return result;
  });
}

Result ub_ncclCommAbort(ncclComm* comm) {
  return guarded([&] { return abort_communicator(comm, find_entry(comm)); });
}

Result ub_ncclCommRevoke(ncclComm* comm, int flags) {
  return guarded([&] {
    if (const EntryPointer entry = find_entry(comm); entry && flags == 0)
      interrupt(*entry, "it called ncclCommRevoke");
    return keeping_context([&] { return nccl().CommRevoke(comm, flags); });
  });
}

Result ub_ncclCommGetAsyncError(ncclComm* comm, Result* state) {
  return guarded([&] {
    const EntryPointer entry = state == nullptr ? nullptr : find_entry(comm);
    if (!entry) return nccl().CommGetAsyncError(comm, state);
    if (entry->has_job()) {  // Its thread is asking NCCL, which wants one caller at a time.
      *state = Result::in_progress;
      return Result::success;
    }
    const Result result = nccl().CommGetAsyncError(comm, state);
    if (result != Result::success || *state != Result::success) return result;
    if (const auto failure = entry->failure()) *state = report(*failure);
    return result;
  });
}

const char* ub_ncclGetLastError(ncclComm* comm) {
  // Not a string, which would be gone when a handler at exit asks.
  thread_local std::array<char, 2048> text;
  guarded([&] {
    const EntryPointer entry = find_entry(comm);
    const auto failure = entry ? entry->failure() : std::nullopt;
    text[(failure ? failure->what() : last_error()).copy(text.data(), text.size() - 1)] = '\0';
    return Result::success;
  });
  return text.data();
}

}  // namespace ub::detail::stand_in
