#include "base/host_memory.hpp"

#include <gtest/gtest.h>

#include <fstream>

namespace ub::test {
namespace {

TEST(HostMemory, IsTheLeastOfTheMachineAndEveryControlGroupAbove) {
  const std::filesystem::path root = testing::TempDir() + "ub-" + std::to_string(::getpid());
  const auto available_after = [&](const std::string& file, const std::string& text) {
    std::filesystem::create_directories((root / file).parent_path());
    std::ofstream(root / file) << text;
    return detail::available_host_memory(root);
  };
  EXPECT_EQ(available_after("proc/meminfo", "MemFree: 1 kB\nMemAvailable:  10 kB\n"), 10240U);
  EXPECT_EQ(available_after("proc/self/cgroup", "1:cpu:/\n0::/job/step\n"), 10240U);
  EXPECT_EQ(available_after("sys/fs/cgroup/job/step/memory.max", "max\n"), 10240U);
  EXPECT_EQ(available_after("sys/fs/cgroup/job/memory.max", "8000\n"), 8000U);
  EXPECT_EQ(available_after("sys/fs/cgroup/job/memory.current", "9000\n"), 0U);
  EXPECT_EQ(available_after("sys/fs/cgroup/job/memory.stat", "inactive_file 4000\nactive_file 500"),
            3500U);
  EXPECT_EQ(available_after("sys/fs/cgroup/memory.max", "100\n"), 100U);
  std::filesystem::remove_all(root);
}

}  // namespace
}  // namespace ub::test
