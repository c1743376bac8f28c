#include "bootstrap/threads.hpp"

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <userbuffers/bootstrap.hpp>

#include "base/fail.hpp"
#include "base/quantities.hpp"
#include "base/stopwatch.hpp"
#include "bootstrap/group.hpp"

namespace ub {
namespace detail {
namespace {

/// An all-gather between threads. After one time-out it fails for all, since rounds could no
/// longer be paired.
class Meeting {
 public:
  explicit Meeting(int size) : arrived_(static_cast<std::size_t>(size)) {}

  void gather(int rank, std::span<const std::byte> mine, std::span<std::byte> all,
              std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    if (failure_) throw Error(*failure_);
    if (all.size() != mine.size() * arrived_.size()) {
      fail(ErrorCode::invalid_argument, "{} ranks' {} bytes do not make {}", arrived_.size(),
           mine.size(), all.size());
    }
    const auto index = static_cast<std::size_t>(rank);
    filling_.resize(all.size());
    std::ranges::copy(mine, std::span(filling_).subspan(index * mine.size()).begin());
    arrived_[index] = true;

    const std::uint64_t round = round_;
    const auto has_ended_after = [&](auto moment) {
      return changed_.wait_for(lock, moment, [&] { return round_ != round || failure_; });
    };
    if (first_missing() == arrived_.size()) {
      // Nobody can replace `complete_` before reading it: the next round needs every rank.
      complete_ = filling_;
      arrived_.assign(arrived_.size(), false);
      ++round_;
      changed_.notify_all();
    } else if (!wait_up_to(timeout, has_ended_after)) {
      const auto late = static_cast<int>(first_missing());
      failure_.emplace(
          ErrorCode::timeout,
          fmt::format("rank {} did not arrive within {}", late, format_duration(timeout)), late);
      changed_.notify_all();
    }
    if (round_ == round && failure_) throw Error(*failure_);
    if (complete_.size() != all.size()) fail(ErrorCode::mismatch, "ranks gathered unequal sizes");
    std::ranges::copy(complete_, all.begin());
  }

 private:
  [[nodiscard]] std::size_t first_missing() const {
    return static_cast<std::size_t>(std::ranges::find(arrived_, false) - arrived_.begin());
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<bool> arrived_;
  std::vector<std::byte> filling_;
  std::vector<std::byte> complete_;
  std::uint64_t round_ = 0;
  std::optional<Error> failure_;
};

}  // namespace

}  // namespace detail

std::vector<Bootstrap> thread_bootstraps(int world_size) {
  detail::check_world_size(world_size);
  const auto meeting = std::make_shared<detail::Meeting>(world_size);
  std::vector<Bootstrap> bootstraps;
  bootstraps.reserve(static_cast<std::size_t>(world_size));
  for (int rank = 0; rank < world_size; ++rank) {
    bootstraps.push_back(
        callback_bootstrap(rank, world_size, [meeting, rank](auto mine, auto all, auto timeout) {
          meeting->gather(rank, mine, all, timeout);
        }));
  }
  return bootstraps;
}

}  // namespace ub
