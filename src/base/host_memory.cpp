#include "base/host_memory.hpp"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

namespace ub::detail {
namespace {

/// The number after the word `label`, or at the start of the file where there is no label.
std::optional<std::size_t> read_number(const std::filesystem::path& path,
                                       std::string_view label = {}) {
  std::ifstream file(path);
  std::string word;
  while (word != label && file >> word) {
  }
  std::size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

}  // namespace

std::size_t available_host_memory(const std::filesystem::path& root) {
  const auto kibibytes = read_number(root / "proc/meminfo", "MemAvailable:");
  std::size_t available = kibibytes ? *kibibytes * 1024 : std::numeric_limits<std::size_t>::max();

  std::ifstream groups(root / "proc/self/cgroup");
  std::string line;
  while (std::getline(groups, line) && !line.starts_with("0::/")) {
  }
  if (!groups) return available;
  for (std::filesystem::path group = line.substr(4);; group = group.parent_path()) {
    const std::filesystem::path folder = root / "sys/fs/cgroup" / group;
    if (const auto limit = read_number(folder / "memory.max")) {
      // Cached files give way.
      const std::size_t room = *limit +
                               read_number(folder / "memory.stat", "inactive_file").value_or(0) +
                               read_number(folder / "memory.stat", "active_file").value_or(0);
      const std::size_t used = read_number(folder / "memory.current").value_or(0);
      available = std::min(available, room - std::min(room, used));
    }
    if (group.empty()) return available;
  }
}

}  // namespace ub::detail
