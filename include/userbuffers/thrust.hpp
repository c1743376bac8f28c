#pragma once

// Header-only.

#include <userbuffers/memory_resource.hpp>

#include <thrust/device_malloc_allocator.h>
#include <thrust/device_ptr.h>

#include <cstddef>
#include <new>

namespace ub {

/// A MemoryResource and a stream as Thrust takes them. For the temporaries of
/// `thrust::cuda::par(allocator).on(stream)`, give it that stream. For a `thrust::device_vector`,
/// leave the stream out: a vector fills and copies itself on the default one.
template <class T>
class ThrustAllocator : public thrust::device_malloc_allocator<T> {
 public:
  template <class Other>
  struct rebind {  // NOLINT(readability-identifier-naming): Thrust's name
    using other = ThrustAllocator<Other>;
  };

  explicit ThrustAllocator(MemoryResource resource, Stream stream = {})
      : resource_(resource), stream_(stream) {}
  template <class Other>
  ThrustAllocator(const ThrustAllocator<Other>& other)
      : resource_(other.resource_), stream_(other.stream_) {}

  thrust::device_ptr<T> allocate(std::size_t count) {
    if (count > this->max_size()) throw std::bad_array_new_length();
    return thrust::device_ptr<T>(static_cast<T*>(
        resource_.allocate(cuda::stream_ref(stream_.handle()), count * sizeof(T), alignof(T))));
  }

  void deallocate(thrust::device_ptr<T> pointer, std::size_t count) noexcept {
    resource_.deallocate(cuda::stream_ref(stream_.handle()), pointer.get(), count * sizeof(T));
  }

  bool operator==(const ThrustAllocator& other) const {
    return resource_ == other.resource_ && stream_ == other.stream_;
  }
  bool operator!=(const ThrustAllocator& other) const { return !(*this == other); }

 private:
  template <class>
  friend class ThrustAllocator;

  MemoryResource resource_;
  Stream stream_;
};

}  // namespace ub
