#include "job.hpp"

#include <regex.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <thread>

namespace ub::test {
namespace {

std::filesystem::path folder_of(const UniqueId& id) {
  return reinterpret_cast<const char*>(id.bytes);
}

[[noreturn]] void be_rank(const Process& process, const std::function<void(const Process&)>& work) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::alarm(60);
  if (std::freopen((folder_of(process.ids[0]) / "log").c_str(), "a", stderr) == nullptr) ::_exit(2);
  std::setvbuf(stderr, nullptr, _IONBF, 0);
  work(process);
  std::exit(testing::Test::HasFailure() ? 1 : 0);
}

}  // namespace

bool matches(const std::string& text, const std::string& pattern) {
  regex_t compiled;
  if (::regcomp(&compiled, pattern.c_str(), REG_EXTENDED | REG_NEWLINE) != 0) std::abort();
  const bool is_found = ::regexec(&compiled, text.c_str(), 0, nullptr, 0) == 0;
  ::regfree(&compiled);
  return is_found;
}

ncclComm* Process::join(int id, Config config) const {
  ncclComm* comm = nullptr;
  EXPECT_EQ(ncclCommInitRankConfig(&comm, size, ids[id], rank, &config),
            config.blocking != 0 ? Result::success : Result::in_progress);
  EXPECT_OK(poll_until_done(comm));
  return comm;
}

void Process::signal(const std::string& event) const {
  std::ofstream(folder_of(ids[0]) / event).close();
}

void Process::await(const std::string& event) const {
  while (!exists(folder_of(ids[0]) / event)) std::this_thread::sleep_for(1ms);
}

std::string run_job(int size, const std::function<void(const Process&)>& work,
                    const Settings& settings) {
  std::vector<UniqueId> ids(2);
  for (UniqueId& id : ids) EXPECT_EQ(ncclGetUniqueId(&id), Result::success);
  std::fflush(stdout);
  std::vector<pid_t> children(size);
  for (int rank = 0; rank < size; ++rank) {
    children[rank] = ::fork();
    if (children[rank] != 0) continue;
    // What the mock makes for ncclCommInitAll is removed with the rest.
    ::setenv("TMPDIR", folder_of(ids[0]).c_str(), 1);
    set({{"BACKEND", "host"}, {"HEAP_SIZE", "32M"}, {"RUN_REPORT", "on"}});
    set(settings);
    be_rank({rank, size, ids}, work);
  }
  std::string failures;
  for (int rank = 0; rank < size; ++rank) {
    int status = -1;
    ::waitpid(children[rank], &status, 0);
    if (status != 0 && status != SIGKILL)
      failures += "rank " + std::to_string(rank) + " has status " + std::to_string(status) + "\n";
  }
  std::ifstream file(folder_of(ids[0]) / "log");
  std::string log{std::istreambuf_iterator<char>(file), {}};
  EXPECT_TRUE(failures.empty()) << failures << log;
  for (const UniqueId& id : ids) remove_all(folder_of(id));
  return log;
}

void die() {
  if (!testing::Test::HasFailure()) std::raise(SIGKILL);
  std::exit(1);
}

void set(const Settings& settings) {
  for (const auto& [name, value] : settings)
    ::setenv(("USERBUFFERS_" + name).c_str(), value.c_str(), 1);
}

Result poll_until_done(ncclComm* comm) {
  Result state = Result::in_progress;
  while (state == Result::in_progress && ncclCommGetAsyncError(comm, &state) == Result::success)
    std::this_thread::yield();
  return state;
}

float sum_of(float value, ncclComm* comm, std::size_t count) {
  Floats data(count, value);
  const Result result = ncclAllReduce(data.data(), data.data(), count, f32, sum, comm, nullptr);
  EXPECT_OK(result == Result::in_progress ? poll_until_done(comm) : result);
  return data.back();
}

std::chrono::nanoseconds time_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::steady_clock::now() - start;
}

}  // namespace ub::test

int main(int count, char** arguments) {
  testing::InitGoogleTest(&count, arguments);
  return RUN_ALL_TESTS();
}
