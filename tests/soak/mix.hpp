#pragma once

#include <atomic>
#include <random>
#include <vector>

#include "soak/draw.hpp"

namespace ub::soak {

/// One rank's part in a random mix of every call, on the whole world and on sub-groups.
class Mix {
 public:
  /// A light mix has few communicators and no large call, for a job that often moves its memory.
  enum class Weight { full, light };
  [[nodiscard]] static std::size_t light_heap_bytes(const test::Rank& rank);

  /// These keep the families of the calls that are running in `activity`. The first is a full mix.
  Mix(const test::Rank& rank, std::uint64_t seed, std::chrono::milliseconds timeout,
      std::atomic<unsigned>& activity);
  Mix(const test::Rank& rank, UserBuffersManager manager, Weight weight,
      std::atomic<unsigned>& activity);

  /// Ranks that pass the same seed draw the same calls from here on.
  void reseed(std::uint64_t seed);
  /// Makes a few calls, eagerly or on a GPU perhaps as a graph, and gives their number.
  /// If it `registers`, it also makes set-up calls, in which a stopped rank cannot always be named.
  std::size_t step(bool registers = false);
  /// Drops the regions that it holds, and throws unless the heap is then whole again.
  void check_heap();
  /// How many this rank has captured.
  [[nodiscard]] std::size_t graphs() const { return graphs_; }
  [[nodiscard]] UserBuffersManager& manager() { return manager_; }
  /// The first is of the whole world, and the last is a sub-group.
  [[nodiscard]] std::vector<Party>& parties() { return parties_; }

 private:
  void enqueue(const std::vector<Call>& calls);
  void add_variants();
  void add_sub_groups();
  /// What differs by rank: regions come and go, and now and then the rank is late.
  void diverge();
  /// Now and then, while calls are queued, registers memory or ends the registration.
  void change_registration();

  const test::Rank& rank_;
  std::atomic<unsigned>& activity_;
  Weight weight_;
  std::mt19937_64 common_;
  std::mt19937_64 own_;
  UserBuffersManager manager_;
  std::vector<Party> parties_;
  Registration registration_;
  std::vector<Region> held_ = std::vector<Region>(16);
  std::size_t graphs_ = 0;
};

}  // namespace ub::soak
