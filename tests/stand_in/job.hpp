#pragma once

// Jobs of processes that use the mock NCCL. The test program links nothing of userbuffers, and runs
// under ub-run.

#include <gtest/gtest.h>

#include <chrono>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "mock/nccl.hpp"

namespace ub::test {

using namespace std::chrono_literals;
using Floats = std::vector<float>;
/// Names without USERBUFFERS_, and their values.
using Settings = std::map<std::string, std::string>;

#define EXPECT_OK(call) EXPECT_EQ(call, Result::success) << ncclGetLastError(nullptr)
#define EXPECT_TEXT(text, pattern) EXPECT_PRED2(matches, text, pattern)

/// Whether the extended regular expression occurs in `text`.
bool matches(const std::string& text, const std::string& pattern);

struct Process {
  int rank;
  int size;
  std::vector<UniqueId> ids;  ///< One for each communicator that a test may make.

  /// The job's communicator with that id, ready for use.
  [[nodiscard]] ncclComm* join(int id = 0, Config config = {}) const;
  /// Lets the ranks wait for each other, outside NCCL.
  void signal(const std::string& event) const;
  void await(const std::string& event) const;
};

/// Runs each rank in a process of its own, which has a minute. Gives their standard error, which
/// ends with their reports.
std::string run_job(int size, const std::function<void(const Process&)>& work,
                    const Settings& settings = {});
/// Ends this rank as a crash would.
[[noreturn]] void die();
void set(const Settings& settings);

/// Polls a communicator until it is no longer in progress, and gives its state.
Result poll_until_done(ncclComm* comm);
/// An all-reduce of `count` times `value`, which gives the last element of the result.
float sum_of(float value, ncclComm* comm, std::size_t count = 4);
std::chrono::nanoseconds time_of(const std::function<void()>& work);

}  // namespace ub::test
