#include "mapping/fork_guard.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <mutex>
#include <set>

namespace ub::detail {
namespace {

struct Guarded {
  std::mutex mutex;
  std::set<int> numbers;
};

Guarded& guarded() {
  static auto& all = *new Guarded;
  return all;
}

/// Each number stays taken, since the child's copy of its owner may yet close it.
void replace_in_child() {
  const FileDescriptor filler(::eventfd(0, EFD_CLOEXEC));
  for (const int number : guarded().numbers) ::dup3(filler.get(), number, O_CLOEXEC);
  guarded().mutex.unlock();
}

}  // namespace

ForkGuard::ForkGuard(std::span<const FileDescriptor> sockets) {
  Guarded& all = guarded();
  [[maybe_unused]] static const int registered = ::pthread_atfork(
      [] { guarded().mutex.lock(); }, [] { guarded().mutex.unlock(); }, replace_in_child);
  for (const FileDescriptor& socket : sockets) {
    if (socket) numbers_.push_back(socket.get());
  }
  const std::scoped_lock lock(all.mutex);
  all.numbers.insert(numbers_.begin(), numbers_.end());
}

ForkGuard::~ForkGuard() {
  const std::scoped_lock lock(guarded().mutex);
  for (const int number : numbers_) guarded().numbers.erase(number);
}

}  // namespace ub::detail
