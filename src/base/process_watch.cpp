#include "base/process_watch.hpp"

#include <poll.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "base/identity.hpp"

namespace ub::detail {

ProcessWatch::Name ProcessWatch::own_name() {
  struct stat space{};
  if (::stat("/proc/self/ns/pid", &space) != 0) return {};
  return {FixedText<64>(fmt::format("{}/{}", space.st_ino, detect_machine())), ::getpid()};
}

ProcessWatch::ProcessWatch(const Name& name) {
  const Name own = own_name();
  if (own.space.str().empty() || name.space != own.space || name.number == own.number) return;
  process_ = FileDescriptor(static_cast<int>(::syscall(SYS_pidfd_open, name.number, 0)));
}

bool ProcessWatch::has_ended() const {
  pollfd watched{process_.get(), POLLIN, 0};
  return process_ && ::poll(&watched, 1, 0) == 1;
}

}  // namespace ub::detail
