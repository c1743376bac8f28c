#include "adapters/torch/heap.hpp"

#include <utility>

#include "adapters/torch/cuda.hpp"
#include "base/fail.hpp"

namespace ub::pytorch {

Heap::Heap(bool is_process_wide, const Bootstrap& bootstrap, const ManagerOptions& options) {
  if (is_process_wide && UserBuffersManager::is_initialized()) {
    detail::fail(ErrorCode::invalid_state,
                 "a process-wide manager exists: C or C++ has made it, or it is finalized and a "
                 "call is still running on it");
  }
  if (is_process_wide) {
    UserBuffersManager::initialize(bootstrap, options);
  } else {
    ordinary_ = std::make_unique<UserBuffersManager>(bootstrap, options);
  }
}

Heap::Heap(UserBuffersManager manager)
    : ordinary_(std::make_unique<UserBuffersManager>(std::move(manager))) {}

Heap::~Heap() {
  graph_pool_.reset();
  if (!ordinary_) UserBuffersManager::finalize();
}

Region Heap::allocate(std::size_t bytes, Stream stream, const AllocateOptions& options) {
  join_graph_pool(stream);
  return manager().allocate(bytes, stream, options);
}

void Heap::set_graph_pool(std::optional<GraphPool> pool) {
  const std::scoped_lock lock(pool_mutex_);
  graph_pool_ = std::move(pool);
}

void Heap::join_graph_pool(Stream stream) {
  const std::scoped_lock lock(pool_mutex_);
  if (graph_pool_ && manager().device() >= 0 &&
      capture_of(stream).status == Capture::Status::active) {
    graph_pool_->join(stream);
  }
}

}  // namespace ub::pytorch
