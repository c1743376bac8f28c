#pragma once

#include <sys/mman.h>

#include <memory>

#include "base/fail.hpp"

namespace ub::soak {

/// `count` objects that this process shares with those that it forks later.
template <class T>
std::shared_ptr<T> share_with_children(std::size_t count = 1) {
  const std::size_t bytes = count * sizeof(T);
  void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) detail::fail_with_errno("mmap");
  std::uninitialized_value_construct_n(static_cast<T*>(data), count);
  return {static_cast<T*>(data), [bytes](T* objects) { ::munmap(objects, bytes); }};
}

}  // namespace ub::soak
