#include "base/identity.hpp"

#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <fstream>

#include "base/fail.hpp"

namespace ub::detail {

std::uint64_t random_word() {
  std::uint64_t word = 0;
  if (::getentropy(&word, sizeof word) != 0) fail_with_errno("getentropy");
  return word;
}

std::uint64_t process_identity() {
  static const std::uint64_t inherited = random_word();
  return inherited + static_cast<std::uint64_t>(::getpid());
}

std::string detect_machine() {
  std::string kernel;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> kernel;
  if (kernel.empty()) {
    std::array<char, 65> host{};
    ::gethostname(host.data(), host.size() - 1);
    kernel = host.data();
  }
  return kernel;
}

std::string detect_node() {
  struct stat network{};
  ::stat("/proc/self/ns/net", &network);
  return fmt::format("{}/net:{}", detect_machine(), network.st_ino);
}

}  // namespace ub::detail
