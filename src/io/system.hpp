#pragma once

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <optional>

#include "device/driver.hpp"
#include "device/pointers.hpp"

namespace ub::detail {

struct CuFileApi;

inline int usable_cores() {
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

/// What a reader stands on. Tests put a faulty or a smaller one in its place.
struct IoSystem {
  /// A thread reads one chunk at a time. Disks want several in flight even where cores are few.
  std::size_t chunk_bytes = 4 << 20;
  std::size_t threads = std::clamp(usable_cores(), 4, 12);

  std::function<ssize_t(int, void*, std::size_t, off_t)> pread = ::pread;
  std::function<std::optional<int>(const void*)> gpu_holding = detail::gpu_holding;
  std::function<Driver(int)> open_gpu = cuda_driver;
  const CuFileApi* cufile = nullptr;  ///< Null for the library itself.
};

}  // namespace ub::detail
