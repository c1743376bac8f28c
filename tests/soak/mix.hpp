#pragma once

#include <atomic>
#include <random>
#include <vector>

#include "soak/draw.hpp"

namespace ub::soak {

/// One rank's part in a random mix of every call, on the whole world and on sub-groups.
class Mix {
 public:
  /// It keeps the families of the calls that are running in `activity`.
  Mix(const test::Rank& rank, std::uint64_t seed, std::chrono::milliseconds timeout,
      std::atomic<unsigned>& activity);

  /// Makes a few calls, eagerly or on a GPU perhaps as a graph, and gives their number.
  /// If it `registers`, it also makes set-up calls, in which a stopped rank cannot always be named.
  std::size_t step(bool registers = false);
  /// Drops the regions that it holds, and throws unless the heap is then whole again.
  void check_heap();
  /// How many this rank has captured.
  [[nodiscard]] std::size_t graphs() const { return graphs_; }

 private:
  void enqueue(const std::vector<Call>& calls);
  void add_sub_groups();
  /// What differs by rank: regions come and go, and now and then the rank is late.
  void diverge();
  /// Now and then, while calls are queued, registers memory or ends the registration.
  void change_registration();

  const test::Rank& rank_;
  std::atomic<unsigned>& activity_;
  std::mt19937_64 common_;
  std::mt19937_64 own_;
  UserBuffersManager manager_;
  std::vector<Party> parties_;
  Registration registration_;
  std::vector<Region> held_ = std::vector<Region>(16);
  std::size_t graphs_ = 0;
};

}  // namespace ub::soak
