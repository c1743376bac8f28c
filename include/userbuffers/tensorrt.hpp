#pragma once

// Header-only, for TensorRT 10.7 and later.

#include <NvInferRuntime.h>

#include <algorithm>
#include <cstdint>
#include <exception>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include <userbuffers/allocator.hpp>
#include <userbuffers/error.hpp>

namespace ub {

/// Gives TensorRT its memory from any Allocator: `runtime->setGpuAllocator(&adapter)`. The
/// allocator outlives it, and it outlives every TensorRT object that uses it. Thread-safe.
class TensorRtAllocator final : public nvinfer1::IGpuAsyncAllocator {
 public:
  explicit TensorRtAllocator(Allocator& allocator) : allocator_(allocator) {}

  /// Null for size 0 and on failure.
  void* allocateAsync(std::uint64_t size, std::uint64_t alignment, nvinfer1::AllocatorFlags flags,
                      cudaStream_t stream) noexcept override {
    return guarded([&] {
      void* memory = allocator_.allocate(size, alignment, stream);
      const auto resizable = 1U << static_cast<unsigned>(nvinfer1::AllocatorFlag::kRESIZABLE);
      if (memory != nullptr && (flags & resizable) != 0) {
        const std::scoped_lock lock(mutex_);
        resizable_[memory] = {size, stream};
      }
      return memory;
    });
  }

  /// The older, synchronous form. Its memory is ready for any stream, so it waits for the last
  /// user.
  void* allocate(std::uint64_t size, std::uint64_t alignment,
                 nvinfer1::AllocatorFlags flags) noexcept override {
    void* memory = allocateAsync(size, alignment, flags, nullptr);
    const bool is_ready = memory != nullptr && guarded([&] {
                            allocator_.synchronize({});
                            return true;
                          });
    if (!is_ready) deallocateAsync(std::exchange(memory, nullptr), nullptr);
    return memory;
  }

  bool deallocateAsync(void* memory, cudaStream_t stream) noexcept override {
    return guarded([&] {
      const std::scoped_lock lock(mutex_);
      allocator_.deallocate(memory, stream);
      resizable_.erase(memory);
      return true;
    });
  }

  /// Moves a resizable block, on the stream that it was allocated on, and waits for that. On null,
  /// the old block is still valid.
  void* reallocate(void* memory, std::uint64_t alignment, std::uint64_t size) noexcept override {
    return guarded([&]() -> void* {
      const Resizable old = find_resizable(memory);
      void* moved = allocator_.allocate(size, alignment, old.stream);
      if (moved == nullptr) return nullptr;
      try {
        allocator_.synchronize(old.stream);  // In a capture this throws, before anything is queued.
        allocator_.copy(moved, memory, std::min(size, old.size), old.stream);
        allocator_.synchronize(old.stream);
      } catch (...) {
        allocator_.deallocate(moved, old.stream);
        throw;
      }
      deallocateAsync(memory, old.stream);
      const std::scoped_lock lock(mutex_);
      resizable_[moved] = {size, old.stream};
      return moved;
    });
  }

  /// Why the latest failure happened, which TensorRT has no way to be told. Empty if none has.
  [[nodiscard]] std::string last_error() const {
    const std::scoped_lock lock(mutex_);
    return last_error_;
  }

 private:
  struct Resizable {
    std::uint64_t size;
    cudaStream_t stream;
  };

  Resizable find_resizable(void* memory) const {
    const std::scoped_lock lock(mutex_);
    const auto found = resizable_.find(memory);
    if (found == resizable_.end()) {
      throw Error(ErrorCode::invalid_argument, "that block was not allocated as resizable");
    }
    return found->second;
  }

  /// Null or false in place of an exception.
  template <class Work>
  auto guarded(Work work) noexcept -> decltype(work()) {
    try {
      return work();
    } catch (const std::exception& error) {
      const std::scoped_lock lock(mutex_);
      last_error_ = error.what();
      return {};
    }
  }

  Allocator& allocator_;
  mutable std::mutex mutex_;
  std::map<void*, Resizable> resizable_;
  std::string last_error_;
};

}  // namespace ub
