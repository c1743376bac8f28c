#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/arithmetic.hpp"
#include "base/fail.hpp"
#include "base/quantities.hpp"
#include "device/cuda/context.hpp"
#include "device/cuda/pinning.hpp"
#include "device/cuda/reaper.hpp"
#include "device/cuda/virtual_memory.hpp"
#include "device/cuda/words.hpp"

namespace ub::detail {
namespace {

using Scope = CudaContext::Scope;

bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus status{};
  check_cuda(cudaStreamIsCapturing(stream.handle(), &status), "cudaStreamIsCapturing");
  return status == cudaStreamCaptureStatusActive;
}

bool host_can_read(const void* pointer) {
  std::byte byte{};
  const iovec to{&byte, 1};
  const iovec from{const_cast<void*>(pointer), 1};
  return ::process_vm_readv(::getpid(), &to, 1, &from, 1, 0) == 1;
}

/// From the stream-ordered allocator, since cudaFree waits for the whole device.
class PrivateMemory final : public Memory {
 public:
  PrivateMemory(CudaContext& context, std::size_t bytes) : context_(context) {
    void* address = nullptr;
    check_cuda(cudaMallocAsync(&address, bytes, context.stream()),
               "allocating " + format_size(bytes));
    set_bytes(address, bytes);
  }
  PrivateMemory(const PrivateMemory&) = delete;
  PrivateMemory& operator=(const PrivateMemory&) = delete;

  ~PrivateMemory() override {
    const Scope scope(context_);
    cudaFreeAsync(data(), context_.stream());
    cudaStreamSynchronize(context_.stream());  // This is when the pool gives memory back.
  }

 private:
  CudaContext& context_;
};

class CudaMemoryDriver final : public MemoryDriver {
 public:
  explicit CudaMemoryDriver(CudaContext& context)
      : context_(context),
        reads_pageable_(context.attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS) != 0) {}

  MemoryPointer create_shared(std::size_t bytes) override {
    return map(Backing::create(context_, round_up(bytes, page_bytes(context_))));
  }

  FileDescriptor export_shared(const Memory& memory) override {
    const Scope scope(context_);
    return descriptor_of(dynamic_cast<const VirtualMemory&>(memory).handle());
  }

  MemoryPointer import_shared(const FileDescriptor& descriptor, std::size_t bytes) override {
    return map(Backing::import(context_, descriptor, bytes));
  }

  void adopt_shared(Memory& memory) override {
    dynamic_cast<VirtualMemory&>(memory).grant_access(context_);
  }

  MemoryPointer create_private(std::size_t bytes) override {
    const Scope scope(context_);
    MemoryPointer memory = reaped(std::make_shared<PrivateMemory>(context_, bytes));
    finish(cudaSuccess, "allocating memory");
    return memory;
  }

  MemoryPointer create_table(std::size_t bytes) override {
    const MemoryPointer table = take_table(context_, bytes);
    return table ? table : create_private(bytes);
  }

  MemoryPointer create_mailbox() override {
    constexpr std::size_t batch = 128;
    MemoryPointer mailbox = context_.take_pinned(mailbox_bytes, batch);
    std::memset(mailbox->data(), 0, mailbox_bytes);
    return mailbox;
  }

  MemoryPointer create_pinned(std::size_t bytes) override { return context_.take_pinned(bytes, 1); }

  MemoryPointer pin(const MemoryPointer& memory) override { return pinned(context_, memory); }

  void on_device(const std::function<void()>& work) override {
    const Scope scope(context_);
    work();
  }

  void write(void* destination, std::span<const std::byte> source) override {
    const Scope scope(context_);
    finish(cudaMemcpyAsync(destination, source.data(), source.size(), cudaMemcpyDefault,
                           context_.stream()),
           "copying to the GPU");
  }

  void fill(void* destination, std::uint32_t pattern, std::size_t bytes) override {
    const Scope scope(context_);
    finish(cuda_api().fill(device_address(destination), pattern, bytes / sizeof pattern,
                           context_.stream()),
           "filling memory");
  }

  void store_words(std::span<const WordAccess> words) override { access(words, true); }

  void load_words(std::span<WordAccess> words) override {
    std::memcpy(words.data(), access(words, false)->data(), words.size_bytes());
  }

  SelfTest::Outcome run_self_test(const SelfTest& test) override {
    const MemoryPointer mailbox = create_mailbox();
    auto* outcome = reinterpret_cast<SelfTest::Outcome*>(mailbox->data());
    const Scope scope(context_);
    finish(launch_self_test(test, outcome, context_.stream()), "running the self-test");
    return *outcome;
  }

  void check_reachable(const void* pointer, std::size_t bytes, Stream stream,
                       std::string_view argument) override {
    if (is_within_one_allocation(pointer, bytes)) return;
    const Scope scope(context_);
    const cudaPointerAttributes first = attributes_of(pointer);
    if (first.type == cudaMemoryTypeUnregistered) {
      if (reads_pageable_) return;
      // What a capture allocates from CUDA's pool is mapped only when its graph is launched.
      if (is_capturing(stream) && !host_can_read(pointer)) return;
      fail(ErrorCode::invalid_argument,
           "{} ({}) is not memory that the GPU can reach: it is unpinned host memory, or freed",
           argument, pointer);
    }
    if (first.devicePointer == nullptr) {
      fail(ErrorCode::invalid_argument, "{} ({}) is on GPU {}, which GPU {} cannot reach", argument,
           pointer, first.device, context_.ordinal());
    }
    if (attributes_of(static_cast<const std::byte*>(pointer) + bytes - 1).type != first.type) {
      fail(ErrorCode::invalid_argument, "{} ({}) has {} bytes, which run past its allocation",
           argument, pointer, bytes);
    }
  }

 private:
  /// The usual case, in one call of the driver. An eager collective asks for each of its buffers.
  [[nodiscard]] bool is_within_one_allocation(const void* pointer, std::size_t bytes) const {
    struct Span {
      CUdeviceptr start = 0;
      std::size_t size = 0;
    };
    CUdeviceptr reachable = 0;
    Span allocation;
    Span mapping;  // A reserved range may be mapped only in part.
    std::array names{CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                     CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
                     CU_POINTER_ATTRIBUTE_MAPPING_SIZE};
    std::array<void*, 5> values{&reachable, &allocation.start, &allocation.size, &mapping.start,
                                &mapping.size};
    const CUdeviceptr start = device_address(pointer);
    const auto holds_it = [&](const Span& span) {
      return span.start <= start && start + bytes <= span.start + span.size;
    };
    const CudaContext::Current current(context_);
    return cuda_api().pointer_attributes(names.size(), names.data(), values.data(), start) ==
               CUDA_SUCCESS &&
           reachable == start && holds_it(allocation) && holds_it(mapping);
  }

  static cudaPointerAttributes attributes_of(const void* pointer) {
    cudaPointerAttributes attributes{};
    check_cuda(cudaPointerGetAttributes(&attributes, pointer), "cudaPointerGetAttributes");
    return attributes;
  }

  MemoryPointer map(std::shared_ptr<Backing> backing) {
    auto memory = std::make_shared<VirtualMemory>(context_, backing->size());
    memory->map(std::move(backing));
    return reaped(std::move(memory));
  }

  /// Gives the mailbox in which the kernel left the words.
  MemoryPointer access(std::span<const WordAccess> words, bool store) {
    MemoryPointer mailbox = create_mailbox();
    auto* copy = reinterpret_cast<WordAccess*>(mailbox->data());
    std::ranges::copy(words, copy);
    const Scope scope(context_);
    finish(launch_word_accesses(copy, static_cast<int>(words.size()), store, context_.stream()),
           "touching mapped memory");
    return mailbox;
  }

  template <class Result>
  void finish(Result queued, std::string_view what) {
    check_cuda(queued, what);
    check_cuda(cudaStreamSynchronize(context_.stream()), what);
  }

  CudaContext& context_;
  bool reads_pageable_;
};

}  // namespace

std::shared_ptr<MemoryDriver> cuda_memory_driver(CudaContext& context) {
  return std::make_shared<CudaMemoryDriver>(context);
}

}  // namespace ub::detail
