#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "device/cuda/api.hpp"
#include "device/driver.hpp"

namespace ub::detail {

/// A GPU's primary context, and what the library keeps in it until the process ends.
class CudaContext {
 public:
  /// Throws where the GPU is unusable.
  static CudaContext& of(int ordinal);

  /// Makes the context current, and then restores the caller's. cudaSetDevice cannot do that: it
  /// would create a context on device 0 for a thread that had none.
  class Current {
   public:
    explicit Current(const CudaContext& context) noexcept;
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current();

   private:
    bool pushed_ = false;
  };

  /// The same, for calls that CUDA would refuse while a capture is under way. Nothing that the
  /// library does is unsafe beside a capture, so it may not invalidate one.
  class Scope {
   public:
    explicit Scope(const CudaContext& context) noexcept : current_(context) { exchange_mode(); }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { exchange_mode(); }

   private:
    void exchange_mode() noexcept { cudaThreadExchangeStreamCaptureMode(&other_mode_); }

    Current current_;
    cudaStreamCaptureMode other_mode_ = cudaStreamCaptureModeRelaxed;
  };

  [[nodiscard]] int ordinal() const noexcept { return ordinal_; }
  [[nodiscard]] int attribute(CUdevice_attribute attribute) const;
  /// For set-up and clean-up. Only the self-test waits there for a peer, and not for long.
  [[nodiscard]] cudaStream_t stream() const noexcept { return stream_; }

  /// Whether the caller means another context's default stream by this one. That is so where a
  /// green or self-made context of this GPU is current. The library's work goes to the primary
  /// context, so it would not follow the caller's.
  [[nodiscard]] bool is_foreign_default(cudaStream_t stream) const noexcept;

  /// False for a stream of another GPU. The context must be current.
  [[nodiscard]] bool runs(cudaStream_t stream) const noexcept;

  /// Both are pooled. An event needs the context to be current. Freeing pinned memory would wait
  /// for the device.
  cudaEvent_t take_event();
  void return_event(cudaEvent_t event);
  /// Where none of this size is spare, it pins `batch` of them.
  MemoryPointer take_pinned(std::size_t bytes, std::size_t batch);

 private:
  class Pinned;

  explicit CudaContext(int ordinal);

  int ordinal_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  std::optional<unsigned long long> id_;
  cudaStream_t stream_ = nullptr;
  std::mutex mutex_;
  std::vector<cudaEvent_t> events_;
  std::map<std::size_t, std::vector<std::byte*>> pinned_;  ///< Spare, by size.
};

/// In the current context.
cudaEvent_t make_event();

/// Exports virtual memory.
FileDescriptor descriptor_of(CUmemGenericAllocationHandle handle);

std::shared_ptr<MemoryDriver> cuda_memory_driver(CudaContext& context);
std::shared_ptr<BackingDriver> cuda_backing_driver(CudaContext& context);
std::shared_ptr<StreamDriver> cuda_stream_driver(CudaContext& context);
std::shared_ptr<QueueDriver> cuda_queue_driver(CudaContext& context);
std::shared_ptr<IpcDriver> cuda_ipc_driver(CudaContext& context);

}  // namespace ub::detail
