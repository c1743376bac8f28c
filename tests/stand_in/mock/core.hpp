#pragma once

// The mock NCCL's communicators and groups. Ranks exchange files in the folder that their unique id
// names. Like NCCL, it compares no calls, and waits for a dead rank until it is aborted.

#include <atomic>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "mock/nccl.hpp"

struct ncclComm {      // NOLINT(readability-identifier-naming)
  std::string prefix;  ///< Of its files.
  int rank = 0;
  int size = 0;
  int device = 0;
  bool is_blocking = true;
  bool is_revoked = false;
  bool is_suspended = false;
  void* own_memory = nullptr;
  std::map<int, float> scalars{};         ///< Of each pre-multiplied sum.
  std::map<std::string, int> messages{};  ///< How many each channel has had.
  std::atomic<ub::test::Result> state{};
  std::atomic<bool> is_aborted = false;
  std::jthread worker{};

  /// It never waits.
  void put(const std::string& channel, const std::string& bytes);
  std::string take(const std::string& channel);
  std::vector<std::string> all_gather(const std::string& mine);
};

namespace ub::test::mock {

void note_call(const char* function);
/// Sets the last error, and fails the open group.
Result reject(Result result, const char* text);
/// Null if it may be used, and else NCCL's complaint.
const char* complaint_about(ncclComm* comm);

/// As cudaSetDevice, it replaces the current context with the primary one.
void set_device();
void await_kernels();

void start_group();
Result end_group();
/// The order of a group's work.
enum class Turn { suspend, resume, send, other };
/// Runs `work` when the group ends. In non-blocking mode it runs 100 ms later.
Result enqueue(ncclComm* comm, std::function<void()> work, Turn turn = Turn::other);
/// Work throws this to give ncclInvalidUsage.
struct Misuse : std::exception {};

}  // namespace ub::test::mock

// Begins the definition of a function under both of NCCL's names. The first is weak, so the mock's
// calls to itself go through the loader, as NCCL's do.
#define MOCK(Returned, name, ...)                                            \
  extern "C" [[gnu::alias("nccl" #name)]] Returned pnccl##name(__VA_ARGS__); \
  extern "C" [[gnu::weak]] Returned nccl##name(__VA_ARGS__)
