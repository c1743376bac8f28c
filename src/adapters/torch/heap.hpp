#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>

#include <userbuffers/graph_pool.hpp>
#include <userbuffers/manager.hpp>

namespace ub::pytorch {

/// A manager and the graph pool that is set for it. A group shares it with its sub-groups.
/// Thread-safe.
class Heap {
 public:
  /// Collective. The process-wide manager is the one that C++ and C see too.
  Heap(bool is_process_wide, const Bootstrap& bootstrap, const ManagerOptions& options);
  explicit Heap(UserBuffersManager manager);
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;
  ~Heap();

  [[nodiscard]] UserBuffersManager& manager() const {
    return ordinary_ ? *ordinary_ : UserBuffersManager::get_instance();
  }

  /// In a capture, it allocates from the graph pool that is set.
  [[nodiscard]] Region allocate(std::size_t bytes, Stream stream, const AllocateOptions& options);
  void set_graph_pool(std::optional<GraphPool> pool);
  /// Makes a capture on `stream`, if there is one, join the graph pool, if one is set.
  void join_graph_pool(Stream stream);

 private:
  std::unique_ptr<UserBuffersManager> ordinary_;
  std::mutex pool_mutex_;
  std::optional<GraphPool> graph_pool_;
};

}  // namespace ub::pytorch
