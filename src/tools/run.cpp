// ub-run: becomes the given program, with the stand-in for NCCL preloaded.
//
// It parses its few flags itself, since it is also part of the wheel, whose build has no CLI11.

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <string>
#include <string_view>

#include "adapters/nccl/preload/path.hpp"
#include "adapters/nccl/settings.hpp"
#include "config.hpp"

namespace ub::detail {
namespace {

constexpr std::string_view help = R"(Usage: ub-run [--report] [--] PROGRAM [ARGUMENT]...

Runs a program that uses NCCL, and its child processes, on the kernels of userbuffers.
The calls that those do not take go to the program's own NCCL.

  --report   At exit, each process that made calls prints which were carried and forwarded
  --version  Print the version
  --help     Print this

  USERBUFFERS_RUN_MAX_SIZE  Larger collectives go to NCCL (default: 64M)
  USERBUFFERS_RUN_REPORT    "on" is the same as --report
  USERBUFFERS_TIMEOUT       The longest wait for a rank (default under ub-run: an hour)
)";

// The statuses of env(1).
constexpr int own_failure = 125;
constexpr int cannot_run = 126;
constexpr int not_found = 127;

/// A bad value should stop the job here, and not make each communicator fall back to NCCL.
void check_settings() {
  resolve_settings({});
  stand_in::max_carried_size();
  stand_in::wants_report();
}

/// The stand-in goes ahead of an NCCL that is preloaded too, and otherwise last, since a
/// sanitizer's library has to be first.
void preload() {
  const std::string path = std::filesystem::canonical(ub_preload_path());
  if (path.find_first_of(" :") != std::string::npos) {
    fail(ErrorCode::unsupported,
         "LD_PRELOAD cannot name \"{}\"; install userbuffers in a path with no space or colon",
         path);
  }
  const char* given = std::getenv("LD_PRELOAD");
  std::string list = given == nullptr ? "" : given;
  if (list.find(path) != std::string::npos) return;
  if (const std::size_t nccl = list.find("libnccl"); nccl != std::string::npos) {
    list.insert(list.find_last_of(" :", nccl) + 1, path + ":");
  } else {
    list += (list.empty() ? "" : ":") + path;
  }
  ::setenv("LD_PRELOAD", list.c_str(), 1);
}

int run(char** arguments) {
  for (; *arguments != nullptr && **arguments == '-';) {
    const std::string_view flag = *arguments++;
    if (flag == "--") break;
    if (flag == "--help" || flag == "-h" || flag == "--version") {
      std::cout << (flag == "--version" ? "ub-run " UB_VERSION "\n" : help);
      return 0;
    }
    if (flag != "--report") fail(ErrorCode::invalid_argument, "{} is no flag; see --help", flag);
    ::setenv("USERBUFFERS_RUN_REPORT", "on", 1);
  }
  if (*arguments == nullptr) fail(ErrorCode::invalid_argument, "name a program to run; see --help");
  check_settings();
  preload();
  ::execvp(*arguments, arguments);
  const int cause = errno;
  std::cerr << fmt::format("ub-run: cannot run {}: {}\n", *arguments, std::strerror(cause));
  return cause == ENOENT ? not_found : cannot_run;
}

}  // namespace
}  // namespace ub::detail

int main(int /*count*/, char** arguments) {
  try {
    return ub::detail::run(arguments + 1);
  } catch (const std::exception& error) {
    std::cerr << "ub-run: " << error.what() << '\n';
    return ub::detail::own_failure;
  }
}
