#include "watchdog.hpp"

#include <mpi.h>

#include <condition_variable>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <thread>
#include <utility>

#include "base/format.hpp"

namespace ub::bench {
namespace {

using Clock = std::chrono::steady_clock;

/// A thread of its own, since the stall may be inside a call on the host.
class Watchdog {
 public:
  Watchdog(std::string name, std::chrono::seconds limit, Platform::Work abort)
      : name_(std::move(name)), limit_(limit), abort_(std::move(abort)) {}
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  void postpone() {
    const std::scoped_lock lock(mutex_);
    deadline_ = Clock::now() + limit_;
  }

  void give_up(const std::string& reason) {
    const std::scoped_lock lock(mutex_);
    abort_once(reason);
  }

  /// Returns whether it gave up.
  bool stop() {
    {
      const std::scoped_lock lock(mutex_);
      is_stopped_ = true;
    }
    stopped_.notify_one();
    thread_.join();
    return gave_up_;
  }

 private:
  void say(const std::string& text) const {
    std::cerr << fmt::format("ub-bench: {} {}\n", name_, text);
  }

  void abort_once(const std::string& reason) {
    if (std::exchange(gave_up_, true)) return;
    say(reason + ". Aborting it, and ending the run");
    // It releases the kernels at once, but its clean-up can block in turn.
    std::thread(abort_).detach();
  }

  void run() {
    std::unique_lock lock(mutex_);
    const auto is_stopped = [this] { return is_stopped_; };
    while (Clock::now() < deadline_) {
      if (stopped_.wait_until(lock, Clock::time_point(deadline_), is_stopped)) return;
    }
    abort_once(fmt::format("made no progress in {} s", limit_.count()));
    // This exit makes the launcher kill the other ranks. By then each has aborted its own kernels.
    if (stopped_.wait_for(lock, limit_, is_stopped)) return;
    say("did not return when it was aborted");
    std::_Exit(1);
  }

  std::string name_;
  std::chrono::seconds limit_;
  Platform::Work abort_;
  std::mutex mutex_;
  std::condition_variable stopped_;
  Clock::time_point deadline_ = Clock::now() + limit_;
  bool is_stopped_ = false;
  bool gave_up_ = false;
  std::thread thread_{[this] { run(); }};
};

}  // namespace

void watch(const std::string& name, std::chrono::seconds limit, const Platform::Work& abort,
           Platform& platform, const std::function<void(const Platform::Work& on_progress)>& work) {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  Watchdog watchdog(fmt::format("rank {}: {}", rank, name), limit, abort);
  try {
    work([&] { watchdog.postpone(); });
  } catch (const std::exception& error) {
    watchdog.give_up(fmt::format("failed: {}", error.what()));
    platform.drain();
  }
  int failed = watchdog.stop() ? 1 : 0;
  MPI_Allreduce(MPI_IN_PLACE, &failed, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
  if (failed == 0) return;
  // No destructors: they would call into a library that is half torn down.
  MPI_Finalize();
  std::_Exit(1);
}

}  // namespace ub::bench
