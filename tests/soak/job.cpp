#include "soak/job.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <thread>

#include "base/fail.hpp"
#include "soak/shared.hpp"

namespace ub::soak {
namespace {

using namespace std::chrono_literals;

/// A rank that has ended with an error of its own is not to blame for the gather. Where several
/// are late, some may be in a roll call that waits for another, so they get the time to say so.
void await_gather(std::span<Post> posts, std::uint64_t number, Clock::time_point deadline) {
  for (const auto start = Clock::now();;) {
    std::optional<int> late;
    bool are_several_late = false;
    for (int rank = 0; std::cmp_less(rank, posts.size()); ++rank) {
      const bool has_ended = posts[rank].has_ended;
      if (posts[rank].gathers > number) continue;
      if (posts[rank].has_failed) {
        throw Error(posts[rank].code, posts[rank].message.str(), posts[rank].culprit);
      }
      if (has_ended) throw Error(ErrorCode::peer_lost, fmt::format("rank {} has died", rank), rank);
      are_several_late = late.has_value();
      late = rank;
    }
    if (!late) return;
    if (Clock::now() > deadline + (are_several_late ? 1s : 0s)) {
      throw Error(ErrorCode::timeout, fmt::format("rank {} timed out", *late), late);
    }
    std::this_thread::sleep_for(
        std::clamp<Clock::duration>((Clock::now() - start) / 8, 50us, 20ms));
  }
}

Bootstrap bootstrap_over(std::span<Post> posts, int rank) {
  const auto gather = [posts, rank](auto mine, auto all, auto timeout) {
    const std::uint64_t number = posts[rank].gathers;
    if (mine.size() > sizeof(Post::gathered[0])) throw std::length_error("too much to gather");
    std::ranges::copy(mine, posts[rank].gathered[number % 2].begin());
    ++posts[rank].gathers;
    await_gather(posts, number, Clock::now() + timeout);
    for (std::size_t from = 0; from < posts.size(); ++from) {
      std::copy_n(posts[from].gathered[number % 2].begin(), mine.size(), &all[from * mine.size()]);
    }
  };
  return callback_bootstrap(rank, static_cast<int>(posts.size()), gather);
}

}  // namespace

void Post::fail(const Error& error) {
  code = error.code();
  culprit = error.rank().value_or(-1);
  failed_at = Clock::now();
  message = detail::FixedText<1024>(error.what());
  has_failed = true;
}

Job::Job(int ranks, const Body& body) : posts_(share_with_children<Post>(ranks)), statuses_(ranks) {
  std::cout.flush();
  for (int rank = 0; rank < ranks; ++rank) {
    const pid_t process = ::fork();
    if (process < 0) detail::fail_with_errno("fork");
    if (process == 0) run_rank(rank, body);
    processes_.push_back(process);
  }
}

Job::~Job() {
  for (int rank = 0; rank < std::ssize(processes_); ++rank) signal(rank, SIGKILL);
  for (std::size_t rank = 0; rank < processes_.size(); ++rank) {
    if (!statuses_[rank]) ::waitpid(processes_[rank], nullptr, 0);
  }
}

void Job::run_rank(int rank, const Body& body) const {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  const std::span posts(posts_.get(), statuses_.size());
  Post& post = posts[rank];
  try {
    body(bootstrap_over(posts, rank), post);
  } catch (const Error& error) {
    post.fail(error);
  } catch (const std::exception& error) {
    std::cerr << fmt::format("ub-soak: rank {}: {}\n", rank, error.what());
    std::exit(1);
  }
  std::exit(0);
}

void Job::signal(int rank, int number) const {
  if (!statuses_[rank]) ::kill(processes_[rank], number);
}

void Job::halt(int rank) const {
  if (statuses_[rank]) return;
  signal(rank, SIGSTOP);
  siginfo_t info{};
  if (::waitid(P_PID, processes_[rank], &info, WSTOPPED | WEXITED | WNOWAIT) != 0)
    detail::fail_with_errno("waitid");
}

bool Job::wait(const std::function<bool()>& is_done, Clock::time_point deadline) {
  for (;;) {
    for (std::size_t rank = 0; rank < processes_.size(); ++rank) {
      int status = 0;
      if (statuses_[rank] || ::waitpid(processes_[rank], &status, WNOHANG) <= 0) continue;
      statuses_[rank] = status;
      posts_.get()[rank].has_ended = true;
    }
    if (is_done()) return true;
    const auto left = deadline - Clock::now();
    if (left <= 0s) return false;
    std::this_thread::sleep_for(std::min<Clock::duration>(left, 5ms));
  }
}

}  // namespace ub::soak
