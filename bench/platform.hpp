#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <userbuffers/manager.hpp>

#include "bootstrap/job_heading.hpp"
#include "config.hpp"

namespace ub::bench {

/// Memory and clocks on one backend. Every implementation is run through the same one.
class Platform {
 public:
  using Work = std::function<void()>;

  virtual ~Platform() = default;

  [[nodiscard]] virtual Stream stream() const = 0;
  /// Without `max_blocks`.
  [[nodiscard]] virtual detail::Equipment equipment() const = 0;
  /// Ordinary memory.
  virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;
  /// The same from the backend's own pool, at its best: one that keeps all that it has had.
  virtual void* allocate_pooled(std::size_t bytes) = 0;
  virtual void free_pooled(void* data) = 0;
  virtual void upload(void* to, std::span<const std::byte> from) = 0;
  virtual void download(std::span<std::byte> to, const void* from) = 0;
  /// Sets every bit but the sign of each byte: no result of the pattern looks like that.
  virtual void poison(void* data, std::size_t bytes) = 0;
  /// The fastest copy that is known here, as work on the stream.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  /// Stands for an engine's own work between two calls. It knows nothing of dependent launch.
  virtual void small_kernel() = 0;

  /// Gives what replays `work` on the stream. The host has no graphs, and runs it again.
  virtual Work capture(const Work& work) = 0;
  /// Of the whole GPU, by the driver's count. 0 on the host.
  virtual std::size_t used_device_bytes() = 0;

  /// The microseconds of each of `samples` runs of `batch`, as replays of a graph if `as_graph`.
  /// `line_up` is called just before the first, and `on_progress` as runs are queued and finish.
  virtual std::vector<double> time(const Work& batch, int samples, bool as_graph,
                                   const Work& line_up, const Work& on_progress) = 0;
  /// Waits for the stream, whatever has failed.
  virtual void drain() noexcept = 0;
};

std::unique_ptr<Platform> host_platform();
/// Makes `device` current.
std::unique_ptr<Platform> cuda_platform(int device);

inline std::unique_ptr<Platform> make_platform([[maybe_unused]] const UserBuffersManager& manager) {
#if UB_WITH_CUDA
  if (manager.backend() == Backend::cuda) return cuda_platform(manager.device());
#endif
  return host_platform();
}

}  // namespace ub::bench
