#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include <userbuffers/export.hpp>

namespace ub {

/// Gathers every rank's `mine`, in rank order, into `all`. Every rank passes the same size.
/// It throws if it fails, and should give up after `timeout`: the library cannot interrupt it.
using AllGather = std::function<void(std::span<const std::byte> mine, std::span<std::byte> all,
                                     std::chrono::milliseconds timeout)>;

class Bootstrap;

/// A bootstrap over any all-gather. `all_gather` runs only inside set-up calls (making a manager or
/// a communicator, `reserve`), on their thread, and is kept until the manager ends.
[[nodiscard]] USERBUFFERS_API Bootstrap callback_bootstrap(int rank, int world_size,
                                                           AllGather all_gather);

/// One bootstrap for each of `world_size` ranks that are threads of this process.
[[nodiscard]] USERBUFFERS_API std::vector<Bootstrap> thread_bootstraps(int world_size);

/// How ranks find each other. No tensor data travels through it.
class Bootstrap {
 public:
  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int world_size() const noexcept { return world_size_; }
  [[nodiscard]] const AllGather& all_gather() const noexcept { return all_gather_; }

 private:
  friend Bootstrap callback_bootstrap(int rank, int world_size, AllGather all_gather);

  Bootstrap(int rank, int world_size, AllGather all_gather)
      : rank_(rank), world_size_(world_size), all_gather_(std::move(all_gather)) {}

  int rank_;
  int world_size_;
  AllGather all_gather_;
};

}  // namespace ub
