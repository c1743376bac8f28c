// NCCL's functions for memory.

#include <algorithm>

#include "adapters/nccl/arena.hpp"
#include "adapters/nccl/group.hpp"
#include "adapters/nccl/nccl.hpp"
#include "adapters/nccl/settings.hpp"
#include "base/fail.hpp"

namespace ub::detail::stand_in {
namespace {

constexpr std::size_t outside_heap = SIZE_MAX;

[[noreturn]] void refuse_window(int rank, std::string_view cause) {
  const std::string text = fmt::format(
      "{}; set USERBUFFERS_HEAP_SIZE=0, and ncclMemAlloc will give NCCL's own memory", cause);
  warn(rank, text);
  throw Error(ErrorCode::invalid_state, text);
}

/// NCCL maps the whole allocation behind a window, and takes this rank's offset in it for every
/// rank's. Its own allocations all start at 0. Ours are parts of the heap, and start alike only if
/// the ranks have allocated alike. Collective.
void check_same_place(const Entry& entry, Carrier& carrier, std::size_t offset) {
  const auto offsets =
      carrier.meeting->gather(offset, {carrier.timeout, [&] { entry.check_not_ended(); }});
  const auto stray = std::ranges::find_if(offsets, [&](auto one) { return one != offsets[0]; });
  if (stray == offsets.end()) return;
  refuse_window(carrier.communicator.rank(),
                fmt::format("ranks 0 and {} have used ncclMemAlloc differently, so that a window's "
                            "memory does not have the same place in their heaps",
                            stray - offsets.begin()));
}

/// Memory from cudaMalloc is left out unless NCCL takes it too: closing a mapping of it waits for
/// the peer's GPU, at a moment that the peer's program has not chosen.
void register_too(Entry& entry, Carrier& carrier, const void* data, std::size_t bytes,
                  const void* handle) {
  if (handle == nullptr || offset_in_heap(data)) return;
  try {
    UserBuffersManager& manager = carrier.family->manager;
    Registration registration = manager.register_virtual_memory(data, bytes);
    if (registration.mapped_bytes() == 0 && nccl_registers_legacy_memory())
      registration = manager.register_memory_locally(data, bytes);
    entry.registrations().add(handle, std::move(registration));
  } catch (const Error& error) {  // Calls are right without it.
    warn(carrier.communicator.rank(),
         fmt::format("registered memory stays staged: {}", error.what()));
  }
}

}  // namespace

Result ub_ncclMemAlloc(void** data, std::size_t bytes) {
  return guarded([&] {
    void* in_heap = data == nullptr ? nullptr : allocate_in_heap(bytes);
    if (in_heap == nullptr) return nccl().MemAlloc(data, bytes);
    *data = in_heap;
    return Result::success;
  });
}

Result ub_ncclMemFree(void* data) {
  return guarded([&] {
    if (free_in_heap(data)) return Result::success;
    // NCCL would unmap the heap.
    if (offset_in_heap(data))
      fail(ErrorCode::invalid_argument, "{} is no live allocation of ncclMemAlloc", data);
    return nccl().MemFree(data);
  });
}

Result ub_ncclCommRegister(ncclComm* comm, void* data, std::size_t bytes, void** handle) {
  return guarded([&] {
    const Result result = nccl().CommRegister(comm, data, bytes, handle);
    const EntryPointer entry = is_error(result) ? nullptr : find_entry(comm);
    if (const auto carrier = entry ? entry->carrier() : nullptr)
      register_too(*entry, *carrier, data, bytes, *handle);
    return result;
  });
}

Result ub_ncclCommDeregister(ncclComm* comm, void* handle) {
  return guarded([&] {
    if (const EntryPointer entry = find_entry(comm)) entry->registrations().end(handle);
    return nccl().CommDeregister(comm, handle);
  });
}

Result ub_ncclCommWindowDeregister(ncclComm* comm, void* window) {
  return guarded([&] {
    if (const EntryPointer entry = find_entry(comm)) entry->registrations().end(window);
    return nccl().CommWindowDeregister(comm, window);
  });
}

Result ub_ncclCommWindowRegister(ncclComm* comm, void* data, std::size_t bytes, void** window,
                                 int flags) {
  const Result ended = in_group([&](Batch& batch) {
    const EntryPointer entry = find_entry(comm);
    const auto carrier = entry ? entry->carrier() : nullptr;
    const std::size_t offset = offset_in_heap(data).value_or(outside_heap);
    const bool is_alone = entry && entry->verdict() == Verdict::one_rank;
    if (!carrier && !is_alone && offset != outside_heap) {
      int rank = 0;
      check(nccl().CommUserRank(comm, &rank));
      refuse_window(rank, "heap memory cannot be a window of a communicator that ub-run forwards");
    }
    const Result result = nccl().CommWindowRegister(comm, data, bytes, window, flags);
    if (!carrier || is_error(result)) return result;
    // NCCL writes the window's handle when the group ends.
    batch.add_task(entry, [=] {
      check_same_place(*entry, *carrier, offset);
      register_too(*entry, *carrier, data, bytes, *window);
    });
    return result;
  });
  // NCCL's own never says that it is in progress, and only ncclCommGetAsyncError tells.
  return ended == Result::in_progress ? Result::success : ended;
}

}  // namespace ub::detail::stand_in
