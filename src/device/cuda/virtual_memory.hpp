#pragma once

// CUDA's virtual memory: address ranges, and the physical memory behind them.

#include <memory>
#include <mutex>
#include <set>

#include "device/cuda/context.hpp"

namespace ub::detail {

/// Physical memory.
class Backing {
 public:
  /// Of the GPU, and exportable. `bytes` are whole pages.
  static std::shared_ptr<Backing> create(CudaContext& context, std::size_t bytes);
  static std::shared_ptr<Backing> import(CudaContext& context, const FileDescriptor& descriptor,
                                         std::size_t bytes);

  Backing(CudaContext& context, CUmemGenericAllocationHandle handle, std::size_t bytes)
      : context_(context), handle_(handle), bytes_(bytes) {}
  Backing(const Backing&) = delete;
  Backing& operator=(const Backing&) = delete;
  ~Backing();

  [[nodiscard]] CUmemGenericAllocationHandle handle() const { return handle_; }
  [[nodiscard]] std::size_t size() const { return bytes_; }

 private:
  CudaContext& context_;
  CUmemGenericAllocationHandle handle_;
  std::size_t bytes_;
};

/// An address range, which may outlive its Backing.
class VirtualMemory final : public Memory {
 public:
  /// `bytes` are whole pages.
  VirtualMemory(CudaContext& context, std::size_t bytes);
  VirtualMemory(const VirtualMemory&) = delete;
  VirtualMemory& operator=(const VirtualMemory&) = delete;
  ~VirtualMemory() override;

  /// In place of what is there. One that is smaller than the range is repeated.
  void map(std::shared_ptr<Backing> backing);
  void unmap();
  /// Lets a GPU reach the range, under this backing and later ones.
  void grant_access(const CudaContext& context);

  [[nodiscard]] CUmemGenericAllocationHandle handle() const { return backing_->handle(); }

 private:
  void set_access(int ordinal) const;

  CudaContext& context_;
  std::shared_ptr<Backing> backing_;
  std::size_t mapped_bytes_ = 0;
  std::mutex mutex_;  ///< The ranks of one process grant access side by side.
  std::set<int> ordinals_;
};

/// The unit in which a GPU's memory is committed and mapped.
std::size_t page_bytes(CudaContext& context);

/// See MemoryDriver::create_table. Dropping it makes no CUDA call. Null if it is too large.
MemoryPointer take_table(CudaContext& context, std::size_t bytes);

}  // namespace ub::detail
