// The mock NCCL's functions that make and end communicators, and those for memory.

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <mutex>
#include <numeric>

#include "mock/core.hpp"

namespace ub::test {
namespace {

using mock::note_call;

std::mutex mutex;
std::vector<void*> free_handles;  ///< The latest one is handed out again, as by malloc.

ncclComm* make(const std::string& prefix, int rank, int size, int device, bool is_blocking) {
  std::unique_lock lock(mutex);
  if (free_handles.empty()) free_handles.push_back(::operator new(sizeof(ncclComm)));
  auto* comm = new (free_handles.back()) ncclComm{prefix, rank, size, device, is_blocking};
  free_handles.pop_back();
  lock.unlock();
  ncclMemAlloc(&comm->own_memory, 4096);
  return comm;
}

Result end(ncclComm* comm) {
  comm->worker = {};
  mock::set_device();
  mock::await_kernels();
  Result state{};
  ncclCommGetAsyncError(comm, &state);
  ncclCommWindowDeregister(comm, comm->own_memory);
  ncclMemFree(comm->own_memory);
  std::destroy_at(comm);
  const std::scoped_lock lock(mutex);
  free_handles.push_back(comm);
  return Result::success;
}

Result initialize(ncclComm** comm, int size, const UniqueId& id, int rank, bool is_blocking) {
  note_call("CommInitRank");
  mock::set_device();
  if (comm == nullptr || rank < 0 || rank >= size)
    return mock::reject(Result::invalid_argument, "mock: invalid rank requested");
  *comm = make(reinterpret_cast<const char*>(id.bytes), rank, size, rank, is_blocking);
  return mock::enqueue(*comm, [made = *comm] { made->all_gather(""); });
}

/// The handle appears only once the child is ready.
void derive(ncclComm* parent, const std::string& name, const std::vector<int>& members,
            ncclComm** child) {
  const auto rank = std::ranges::find(members, parent->rank) - members.begin();
  ncclComm* made = make(parent->prefix + name + "-", static_cast<int>(rank),
                        static_cast<int>(members.size()), parent->device, parent->is_blocking);
  made->all_gather("");
  std::atomic_ref(*child).store(made);
}

/// As in NCCL, it waits for all ranks, and finds a repeated call only when the group ends.
Result change_sleep(ncclComm* comm, mock::Turn turn) {
  mock::set_device();
  const auto work = [=, suspends = turn == mock::Turn::suspend] {
    if (comm->is_suspended == suspends) throw mock::Misuse();
    comm->all_gather("");
    comm->is_suspended = suspends;
  };
  return mock::enqueue(comm, work, turn);
}

}  // namespace

MOCK(Result, GetVersion, int* version) {
  *version = 29999;
  return Result::success;
}

MOCK(Result, GetUniqueId, UniqueId* id) {
  std::string folder = std::filesystem::temp_directory_path() / "mock-nccl-XXXXXX";
  if (folder.size() + 2 > sizeof *id || ::mkdtemp(folder.data()) == nullptr)
    return mock::reject(Result::system_error, "mock: TMPDIR is too long or cannot be written");
  *id = {};
  (folder + "/").copy(reinterpret_cast<char*>(id->bytes), sizeof *id);
  return Result::success;
}

MOCK(Result, CommInitRank, ncclComm** comm, int size, UniqueId id, int rank) {
  return initialize(comm, size, id, rank, true);
}

MOCK(Result, CommInitRankConfig, ncclComm** comm, int size, UniqueId id, int rank, void* config) {
  return initialize(comm, size, id, rank, static_cast<Config*>(config)->blocking != 0);
}

MOCK(Result, CommInitRankScalable, ncclComm** comm, int size, int rank, int /*id_count*/,
     UniqueId* ids, void* /*config*/) {
  return initialize(comm, size, ids[0], rank, true);
}

MOCK(Result, CommInitAll, ncclComm** comms, int size, const int* /*devices*/) {
  UniqueId id;
  if (const Result result = ncclGetUniqueId(&id); is_error(result)) return result;
  mock::start_group();
  for (int rank = 0; rank < size; ++rank) initialize(comms + rank, size, id, rank, true);
  return mock::end_group();
}

MOCK(Result, CommSplit, ncclComm* comm, int color, int key, ncclComm** child, void* /*config*/) {
  note_call("CommSplit");
  mock::set_device();
  *child = nullptr;
  return mock::enqueue(comm, [=] {
    const auto colors = comm->all_gather(std::to_string(color));
    const auto keys = comm->all_gather(std::to_string(key));
    const std::string name = std::to_string(comm->messages["splits"]++) + "c" + colors[comm->rank];
    if (color == detail::stand_in::no_color) return;
    std::vector<int> members(comm->size);
    std::iota(members.begin(), members.end(), 0);
    std::erase_if(members, [&](int rank) { return std::stoi(colors[rank]) != color; });
    std::ranges::sort(members, {},
                      [&](int rank) { return std::pair(std::stoi(keys[rank]), rank); });
    derive(comm, name, members, child);
  });
}

MOCK(Result, CommShrink, ncclComm* comm, int* excluded, int count, ncclComm** child,
     void* /*config*/, int /*flags*/) {
  std::vector<int> members(comm->size);
  std::iota(members.begin(), members.end(), 0);
  for (int index = 0; index < count; ++index) std::erase(members, excluded[index]);
  comm->is_revoked = false;
  *child = nullptr;
  return mock::enqueue(comm, [=] { derive(comm, "shrunk", members, child); });
}

MOCK(Result, CommFinalize, ncclComm* comm) {
  note_call("CommFinalize");
  return mock::enqueue(comm, [] {});
}

MOCK(Result, CommDestroy, ncclComm* comm) {
  note_call("CommDestroy");
  return comm == nullptr ? Result::success : end(comm);
}

MOCK(Result, CommAbort, ncclComm* comm) {
  note_call("CommAbort");
  comm->is_aborted = true;
  return end(comm);
}

MOCK(Result, CommRevoke, ncclComm* comm, int /*flags*/) {
  comm->is_revoked = true;
  return Result::success;
}

MOCK(Result, CommSuspend, ncclComm* comm, int flags) {
  note_call("CommSuspend");
  if ((flags & detail::stand_in::suspend_memory) == 0) return Result::success;
  return change_sleep(comm, mock::Turn::suspend);
}

MOCK(Result, CommResume, ncclComm* comm) {
  note_call("CommResume");
  return change_sleep(comm, mock::Turn::resume);
}

MOCK(Result, CommGetAsyncError, ncclComm* comm, Result* state) {
  *state = comm->state;
  return Result::success;
}

MOCK(Result, CommCount, ncclComm* comm, int* size) {
  *size = comm->size;
  return Result::success;
}

MOCK(Result, CommUserRank, ncclComm* comm, int* rank) {
  *rank = comm->rank;
  return Result::success;
}

MOCK(Result, CommCuDevice, ncclComm* comm, int* device) {
  note_call("CommCuDevice");
  *device = comm->device;
  return Result::success;
}

MOCK(Result, MemAlloc, void** data, std::size_t bytes) {
  note_call("MemAlloc");
  *data = std::malloc(bytes);
  return Result::success;
}

MOCK(Result, MemFree, void* data) {
  note_call("MemFree");
  std::free(data);
  return Result::success;
}

MOCK(Result, CommRegister, ncclComm* /*comm*/, void* data, std::size_t /*bytes*/, void** handle) {
  note_call("CommRegister");
  *handle = data;
  return Result::success;
}

MOCK(Result, CommDeregister, ncclComm* /*comm*/, void* /*handle*/) {
  note_call("CommDeregister");
  return Result::success;
}

MOCK(Result, CommWindowDeregister, ncclComm* /*comm*/, void* /*window*/) {
  note_call("CommWindowDeregister");
  return Result::success;
}

MOCK(Result, CommWindowRegister, ncclComm* comm, void* data, std::size_t bytes, void** window,
     int /*flags*/) {
  note_call("CommWindowRegister");
  return mock::enqueue(comm, [=] {
    comm->all_gather("");
    ncclCommRegister(comm, data, bytes, window);
  });
}

}  // namespace ub::test
