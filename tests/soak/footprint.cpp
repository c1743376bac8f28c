#include "soak/footprint.hpp"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "support/expectations.hpp"
#include "support/gpu.hpp"

namespace ub::soak {

Footprint Footprint::of_this_process(bool on_gpu) {
  Footprint now;
  now.descriptors = test::open_descriptors();
  now.threads = std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  const struct mallinfo2 info = ::mallinfo2();
  now.allocated_kib = (info.uordblks + info.hblkhd) >> 10;
  std::ifstream maps("/proc/self/maps");
  now.mappings = std::count(std::istreambuf_iterator(maps), {}, '\n');
  std::size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  now.resident_kib = pages * ::sysconf(_SC_PAGESIZE) >> 10;
  if (on_gpu) now.gpu_mib = test::gpu::used_bytes() >> 20;
  return now;
}

}  // namespace ub::soak
