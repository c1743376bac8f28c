#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>
#include <utility>

#include "base/thread.hpp"

namespace ub::detail {

/// Takes a busy port off the progress thread's hands. It sleeps until it is roused, and then serves
/// for as long as there is work.
class HelperThread {
 public:
  /// `serve` says whether anything moved.
  explicit HelperThread(std::function<bool()> serve)
      : serve_(std::move(serve)), thread_(start_thread([this] { run(); })) {}
  HelperThread(const HelperThread&) = delete;
  HelperThread& operator=(const HelperThread&) = delete;
  ~HelperThread() {
    state_ = State::ending;
    state_.notify_one();
    thread_.join();
  }

  void rouse() {
    if (change(State::asleep, State::serving)) state_.notify_one();
  }
  [[nodiscard]] bool is_serving() const { return state_ == State::serving; }

 private:
  enum class State { asleep, serving, ending };

  bool change(State from, State to) { return state_.compare_exchange_strong(from, to); }

  void run() {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::milliseconds longest_lull{2};
    for (state_.wait(State::asleep); state_ != State::ending; state_.wait(State::asleep)) {
      for (auto last_work = Clock::now(); is_serving();) {
        if (serve_()) {
          last_work = Clock::now();
        } else if (Clock::now() - last_work < longest_lull) {
          std::this_thread::yield();
        } else {
          change(State::serving, State::asleep);
        }
      }
    }
  }

  std::function<bool()> serve_;
  std::atomic<State> state_ = State::asleep;
  std::thread thread_;
};

}  // namespace ub::detail
