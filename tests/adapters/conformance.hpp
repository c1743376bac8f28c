#pragma once

// One suite for everything that hands out memory. Each interface instantiates it in its own file.

#include <algorithm>
#include <functional>
#include <string>

#include "support/worlds.hpp"

namespace ub::test {

/// One rank alone, with a heap of `heap_bytes`. On CUDA it is skipped where there is no GPU.
class Solo : public testing::Test {
 public:
  static constexpr std::size_t heap_bytes = 16 << 20;

  std::optional<Rank> rank;
  std::optional<UserBuffersManager> manager;

 protected:
  void start(Backend backend) {
    if (backend == Backend::cuda && gpu::count() == 0) GTEST_SKIP() << "no GPU";
    rank.emplace(World{backend, 1}, 0, [] { return thread_bootstraps(1)[0]; });
    manager.emplace(rank->manager(heap_bytes));
  }
};

class OnEachBackend : public Solo, public testing::WithParamInterface<World> {
 protected:
  void SetUp() override { start(GetParam().backend); }
};

inline auto each_backend() {
  return testing::Values(World{Backend::host, 1}, World{Backend::cuda, 1});
}

/// An interface's calls, which keep alive what they need.
struct Interface {
  std::function<void*(std::size_t bytes, std::size_t alignment, Stream)> allocate;
  std::function<void(void*, Stream)> deallocate;
};

struct Subject {
  enum class Refusal { error, bad_alloc, null };

  std::string name;
  Refusal refusal;  ///< How it says that there is no room.
  bool is_in_heap;
  std::function<Interface(UserBuffersManager&, Stream)> make;
  Backend backend = Backend::host;

  friend std::ostream& operator<<(std::ostream& out, const Subject& subject) {
    return out << subject.name << (subject.backend == Backend::cuda ? "_cuda" : "_host");
  }
};

/// For an interface on top of Allocator: a subject over each implementation, on each backend.
std::vector<Subject> over_each_allocator(
    const std::string& name, Subject::Refusal refusal,
    const std::function<Interface(std::shared_ptr<Allocator>)>& adapt);
std::vector<Subject> on_each_backend(std::vector<Subject> subjects);

class Conformance : public Solo, public testing::WithParamInterface<Subject> {
 protected:
  void SetUp() override {
    start(GetParam().backend);
    if (!IsSkipped()) subject = GetParam().make(*manager, rank->stream());
  }

  Interface subject;
};

}  // namespace ub::test
