#pragma once

#include <memory>

#include <userbuffers/export.hpp>
#include <userbuffers/manager.hpp>
#include <userbuffers/types.hpp>

namespace ub {

namespace detail {
class Pool;
}

/// Lets CUDA graphs reuse each other's memory, so that many cost about what the largest does.
///
/// Graphs on one pool must not run at the same time. A region that one of them keeps may lie where
/// an earlier capture had a temporary, so use it before that earlier graph is replayed. The space
/// goes back to the heap with the last of the graphs. All calls are local, and copies of this
/// object stand for the same pool.
class USERBUFFERS_API GraphPool {
 public:
  explicit GraphPool(const UserBuffersManager& manager);

  /// Makes the capture that is under way on `stream` allocate from this pool, through any
  /// interface and on any of its streams. Call it before the capture allocates. A pool serves one
  /// capture at a time. The host backend ignores it.
  void join(Stream stream) const;

 private:
  std::shared_ptr<detail::Heap> heap_;
  std::shared_ptr<detail::Pool> pool_;
};

}  // namespace ub
