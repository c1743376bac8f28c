#pragma once

#include <sys/types.h>

#include <string_view>
#include <thread>

#include <userbuffers/userbuffers.hpp>

#include "base/file_descriptor.hpp"
#include "support/reference.hpp"
#include "support/world.hpp"

namespace ub::test {

/// The last of three ranks, as a process that a test may kill or stop. The other two are threads
/// of the test. It uses the callback bootstrap, over a socket to the test.
class ChildRank {
 public:
  static constexpr std::string_view flag = "--child-rank";
  /// What it reduces, out of place.
  static constexpr Message message{300'007};

  /// It makes `calls` calls and exits, with its manager and regions still alive.
  ChildRank(const Bootstrap& proxy, const World& world, int calls);
  ChildRank(const ChildRank&) = delete;
  ChildRank& operator=(const ChildRank&) = delete;
  ~ChildRank();

  void signal(int number) const;
  /// Its wait status.
  int wait();

  /// The child's main.
  static int run(std::string_view backend, std::string_view calls, std::string_view node);

 private:
  pid_t pid_ = 0;
  detail::FileDescriptor socket_;
  std::jthread relay_;
};

}  // namespace ub::test
