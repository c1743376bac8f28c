#include "mock/core.hpp"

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

using Jobs = std::multimap<int, std::function<void()>>;  ///< By their turn.

struct Group {
  int depth = 0;
  Result error = Result::success;
  std::map<ncclComm*, Jobs> jobs;
};
thread_local Group group;

std::mutex mutex;
std::map<std::string, int> calls;
std::atomic<const char*> last_error = "";

void run(ncclComm* comm, const Jobs& jobs) {
  try {
    for (const auto& [turn, job] : jobs) job();
    comm->state = Result::success;
  } catch (const Aborted&) {
    comm->state = Result::remote_error;
  }
}

}  // namespace

void note_call(const char* function) {
  const std::scoped_lock lock(mutex);
  ++calls[function];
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
  return result;
}

Result enqueue(ncclComm* comm, std::function<void()> work, bool is_send) {
  if (const char* text = complaint_about(comm)) return reject(Result::invalid_argument, text);
  start_group();
  group.jobs[comm].emplace(is_send ? 0 : 1, std::move(work));
  return end_group();
}

}  // namespace mock

extern "C" int calls_of(const char* function) {
  const std::scoped_lock lock(mock::mutex);
  return mock::calls[function];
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
