#pragma once

// Header-only, for TensorRT 10.7 and later.

#include <NvInferRuntime.h>

#include <algorithm>
#include <cstdint>
#include <exception>
#include <map>
#include <mutex>
#include <string>
#include <type_traits>
#include <utility>

#include <userbuffers/allocator.hpp>
#include <userbuffers/error.hpp>
#include <userbuffers/stream_reader.hpp>

namespace ub {

namespace detail {

/// TensorRT takes no exception, and has no way to be told a cause.
class TensorRtErrors {
 public:
  /// Why the latest failure happened. Empty if none has.
  [[nodiscard]] std::string last_error() const {
    const std::scoped_lock lock(mutex_);
    return last_error_;
  }

 protected:
  /// Gives `failure`, by default null or false, in place of an exception.
  template <class Work, class Result = std::invoke_result_t<Work>>
  Result guarded(Work work, Result failure = {}) noexcept {
    try {
      return work();
    } catch (const std::exception& error) {
      note(error.what());
    } catch (...) {
      note("an exception that is no std::exception");
    }
    return failure;
  }

 private:
  void note(const char* text) {
    const std::scoped_lock lock(mutex_);
    last_error_ = text;
  }

  mutable std::mutex mutex_;
  std::string last_error_;
};

}  // namespace detail

/// Gives TensorRT its memory from any Allocator: `runtime->setGpuAllocator(&adapter)`. The
/// allocator outlives it, and it outlives every TensorRT object that uses it. Thread-safe.
class TensorRtAllocator final : public nvinfer1::IGpuAsyncAllocator, public detail::TensorRtErrors {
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

  Allocator& allocator_;
  mutable std::mutex mutex_;
  std::map<void*, Resizable> resizable_;
};

/// Gives TensorRT an engine from the cursor of either reader, which outlives it:
/// `runtime->deserializeCudaEngine(adapter)`.
class TensorRtStreamReader final : public nvinfer1::IStreamReaderV2, public detail::TensorRtErrors {
 public:
  explicit TensorRtStreamReader(StreamReader& reader) : reader_(reader) {}

  /// 0 at the end, and -1 on failure.
  std::int64_t read(void* destination, std::int64_t bytes, cudaStream_t stream) noexcept override {
    const auto work = [&] {
      if (bytes < 0) throw Error(ErrorCode::invalid_argument, "a read's size is negative");
      return static_cast<std::int64_t>(reader_.read(destination, bytes, stream));
    };
    return guarded(work, std::int64_t{-1});
  }

  bool seek(std::int64_t offset, nvinfer1::SeekPosition where) noexcept override {
    static_assert(static_cast<SeekFrom>(nvinfer1::SeekPosition::kCUR) == SeekFrom::cursor &&
                  static_cast<SeekFrom>(nvinfer1::SeekPosition::kEND) == SeekFrom::end);
    return guarded([&] {
      reader_.seek(offset, static_cast<SeekFrom>(where));
      return true;
    });
  }

 private:
  StreamReader& reader_;
};

#if NV_TENSORRT_MAJOR < 11
/// The same for the older interface, from which TensorRT 11 takes no engine.
class TensorRtLegacyStreamReader final : public nvinfer1::IStreamReader {
 public:
  explicit TensorRtLegacyStreamReader(StreamReader& reader) : newer_(reader) {}

  std::int64_t read(void* destination, std::int64_t bytes) override {
    return newer_.read(destination, bytes, nullptr);
  }
  [[nodiscard]] std::string last_error() const { return newer_.last_error(); }

 private:
  TensorRtStreamReader newer_;
};
#endif

}  // namespace ub
