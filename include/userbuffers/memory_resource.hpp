#pragma once

// Header-only. Before CCCL 3.1, include this first or define the macro yourself, as RMM does.
#ifndef LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#endif

#include <cuda/memory_resource>

#include <cstddef>
#include <cstdio>
#include <new>
#include <utility>

#include <userbuffers/allocator.hpp>
#include <userbuffers/error.hpp>

namespace ub {

/// A stream-ordered resource of libcu++'s cuda::mr over any Allocator, which outlives it. Copies
/// are cheap, and equal. It has both spellings of that interface: CCCL 3.1's, and the earlier one.
///
/// Zero bytes give null, and no room throws a std::bad_alloc. Freeing never throws, and reports a
/// pointer that it does not know on standard error.
class MemoryResource {
 public:
  explicit MemoryResource(Allocator& allocator) noexcept : allocator_(&allocator) {}

  [[nodiscard]] void* allocate(cuda::stream_ref stream, std::size_t bytes,
                               std::size_t alignment = 0) const {
    try {
      return allocator_->allocate(bytes, alignment, stream.get());
    } catch (const Error& error) {
      if (error.code() != ErrorCode::out_of_memory) throw;
      throw NoRoom(error);
    }
  }

  void deallocate(cuda::stream_ref stream, void* pointer, std::size_t /*bytes*/,
                  std::size_t /*alignment*/ = 0) const noexcept {
    try {
      allocator_->deallocate(pointer, stream.get());
    } catch (const std::exception& error) {
      std::fprintf(stderr, "userbuffers: %s\n", error.what());
    }
  }

  /// Usable at once on any stream. It waits for the allocator's own.
  [[nodiscard]] void* allocate_sync(std::size_t bytes, std::size_t alignment = 0) const {
    const cuda::stream_ref stream(allocator_->stream().handle());
    void* pointer = allocate(stream, bytes, alignment);
    try {
      allocator_->synchronize(stream.get());
    } catch (...) {
      deallocate(stream, pointer, bytes);
      throw;
    }
    return pointer;
  }

  void deallocate_sync(void* pointer, std::size_t bytes,
                       std::size_t /*alignment*/ = 0) const noexcept {
    deallocate(cuda::stream_ref(allocator_->stream().handle()), pointer, bytes);
  }

  [[nodiscard]] void* allocate_async(std::size_t bytes, std::size_t alignment,
                                     cuda::stream_ref stream) const {
    return allocate(stream, bytes, alignment);
  }
  void deallocate_async(void* pointer, std::size_t bytes, std::size_t /*alignment*/,
                        cuda::stream_ref stream) const noexcept {
    deallocate(stream, pointer, bytes);
  }
  [[nodiscard]] void* allocate(std::size_t bytes, std::size_t alignment = 0) const {
    return allocate_sync(bytes, alignment);
  }
  void deallocate(void* pointer, std::size_t bytes, std::size_t /*alignment*/ = 0) const noexcept {
    deallocate_sync(pointer, bytes);
  }

  friend bool operator==(const MemoryResource&, const MemoryResource&) noexcept = default;
  friend constexpr void get_property(const MemoryResource& /*resource*/,
                                     cuda::mr::device_accessible /*property*/) noexcept {}

 private:
  class NoRoom : public std::bad_alloc {
   public:
    explicit NoRoom(Error cause) noexcept : cause_(std::move(cause)) {}
    [[nodiscard]] const char* what() const noexcept override { return cause_.what(); }

   private:
    Error cause_;
  };

  Allocator* allocator_;
};

}  // namespace ub
