#include "mock/core.hpp"

#include <dlfcn.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <mutex>
#include <utility>

using namespace std::chrono_literals;

namespace {
struct Aborted : std::exception {};
}  // namespace

void ncclComm::put(const std::string& channel, const std::string& bytes) {
  const std::string path = prefix + channel + "." + std::to_string(messages["put" + channel]++);
  std::ofstream(path + ".part") << bytes;
  std::filesystem::rename(path + ".part", path);
}

std::string ncclComm::take(const std::string& channel) {
  const std::string path = prefix + channel + "." + std::to_string(messages["take" + channel]++);
  for (; !is_aborted; std::this_thread::sleep_for(200us)) {
    if (std::ifstream file{path}) return {std::istreambuf_iterator<char>(file), {}};
  }
  throw Aborted();
}

std::vector<std::string> ncclComm::all_gather(const std::string& mine) {
  put("from" + std::to_string(rank), mine);
  std::vector<std::string> all(size);
  for (int peer = 0; peer < size; ++peer) all[peer] = take("from" + std::to_string(peer));
  return all;
}

namespace ub::test {
namespace mock {
namespace {

using Jobs = std::multimap<Turn, std::function<void()>>;  ///< By their turn.

struct Group {
  int depth = 0;
  Result error = Result::success;
  std::map<ncclComm*, Jobs> jobs;
};
thread_local Group group;

std::mutex mutex;
std::map<std::string, int> calls;
std::map<std::string, void*> contexts;
std::atomic<const char*> last_error = "";
std::atomic<int> kernels = 0;

/// Null unless the test has loaded the mock of CUDA into the global scope.
template <class Argument>
auto find_in_cuda(const char* name) {
  return reinterpret_cast<int (*)(Argument)>(::dlsym(RTLD_DEFAULT, name));
}

void run(ncclComm* comm, const Jobs& jobs) {
  try {
    for (const auto& [turn, job] : jobs) job();
    comm->state = Result::success;
  } catch (const Aborted&) {
    comm->state = Result::remote_error;
  } catch (const Misuse&) {
    last_error = "mock: already suspended, or not suspended";
    comm->state = Result::invalid_usage;
  }
}

}  // namespace

void note_call(const char* function) {
  const std::scoped_lock lock(mutex);
  ++calls[function];
  contexts[function] = current_context();
}

void set_device() {
  static int primary = 0;
  if (const auto set = find_in_cuda<void*>("cuCtxSetCurrent")) set(&primary);
}

void await_kernels() {
  while (kernels != 0) std::this_thread::sleep_for(1ms);
}

Result reject(Result result, const char* text) {
  last_error = text;
  if (group.depth != 0) group.error = result;
  return result;
}

const char* complaint_about(ncclComm* comm) {
  if (comm == nullptr) return "mock: comm argument is NULL";
  if (comm->is_revoked) return "mock: communicator was revoked";
  return comm->state == Result::in_progress ? "mock: communicator is in progress" : nullptr;
}

void start_group() { ++group.depth; }

Result end_group() {
  if (group.depth == 0) return reject(Result::invalid_usage, "mock: not in a group");
  if (--group.depth != 0) return Result::success;
  const Group ended = std::exchange(group, {});
  if (ended.error != Result::success) return ended.error;
  Result result = Result::success;
  std::vector<std::jthread> blocking;
  for (const auto& [comm, jobs] : ended.jobs) {
    if (comm->is_blocking) {
      blocking.emplace_back(run, comm, jobs);
      continue;
    }
    comm->state = result = Result::in_progress;
    comm->worker = std::jthread(
        [](ncclComm* late, const Jobs& its_jobs) {
          std::this_thread::sleep_for(100ms);
          run(late, its_jobs);
        },
        comm, jobs);
  }
  blocking.clear();
  for (const auto& [comm, jobs] : ended.jobs) {
    if (!comm->is_blocking) continue;
    set_device();
    if (comm->state == Result::invalid_usage) result = comm->state.exchange(Result::success);
  }
  return result;
}

Result enqueue(ncclComm* comm, std::function<void()> work, Turn turn) {
  if (const char* text = complaint_about(comm)) return reject(Result::invalid_argument, text);
  start_group();
  group.jobs[comm].emplace(turn, std::move(work));
  return end_group();
}

}  // namespace mock

extern "C" int calls_of(const char* function) {
  const std::scoped_lock lock(mock::mutex);
  return mock::calls[function];
}

extern "C" void count_kernels(int change) { mock::kernels += change; }

extern "C" void* current_context() {
  void* context = nullptr;
  if (const auto get = mock::find_in_cuda<void**>("cuCtxGetCurrent")) get(&context);
  return context;
}

extern "C" void* context_in(const char* function) {
  const std::scoped_lock lock(mock::mutex);
  return mock::contexts[function];
}

MOCK(Result, GroupStart) {
  mock::start_group();
  return Result::success;
}
MOCK(Result, GroupEnd) { return mock::end_group(); }
// Its estimate is the number of calls, none of which runs.
MOCK(Result, GroupSimulateEnd, void* estimate) {
  const mock::Group ended = std::exchange(mock::group, {});
  for (const auto& [comm, jobs] : ended.jobs) *static_cast<std::size_t*>(estimate) += jobs.size();
  return Result::success;
}
MOCK(const char*, GetLastError, ncclComm* /*comm*/) { return mock::last_error; }
MOCK(const char*, GetErrorString, Result /*result*/) { return "mock: an error"; }

}  // namespace ub::test
