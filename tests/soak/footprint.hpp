#pragma once

#include <cstddef>

namespace ub::soak {

/// What a process holds.
struct Footprint {
  std::size_t allocated_kib = 0;
  std::size_t resident_kib = 0;  ///< Shared pages count once they are touched.
  std::size_t mappings = 0;
  std::size_t descriptors = 0;
  std::size_t threads = 0;
  std::size_t gpu_mib = 0;  ///< Of the whole GPU, so other processes count too.

  static Footprint of_this_process(bool on_gpu);
};

}  // namespace ub::soak
