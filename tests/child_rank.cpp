#include "child_rank.hpp"

#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>

#include "support/expectations.hpp"
#include "support/gpu.hpp"

namespace {
bool is_child = false;
}

// A child exits with its manager alive, and so with objects of UCX that nothing points to any more.
// NOLINTNEXTLINE(*-reserved-identifier,*-identifier-naming,misc-use-internal-linkage)
extern "C" int __lsan_is_turned_off() { return is_child ? 1 : 0; }

namespace ub::test {

ChildRank::ChildRank(const Bootstrap& proxy, const World& world, int calls) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    detail::fail_with_errno("socketpair");
  }
  socket_ = detail::FileDescriptor(ends[0]);
  const detail::FileDescriptor theirs(ends[1]);
  std::array<std::string, 5> words{
      "/proc/self/exe", std::string(flag), world.backend == Backend::cuda ? "cuda" : "host",
      std::to_string(calls), std::string(world.spans_nodes() ? world.nodes.substr(2) : "")};
  const std::array<char*, 6> arguments{words[0].data(), words[1].data(), words[2].data(),
                                       words[3].data(), words[4].data(), nullptr};
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDIN_FILENO);
  errno = ::posix_spawn(&pid_, arguments[0], &actions, nullptr, arguments.data(), environ);
  if (errno != 0) detail::fail_with_errno("posix_spawn");
  ::posix_spawn_file_actions_destroy(&actions);

  relay_ = std::jthread([this, proxy] {
    Bytes mine(1 << 16);
    for (ssize_t size = 0; (size = ::recv(socket_.get(), mine.data(), mine.size(), 0)) > 0;) {
      Bytes all(3 * size);
      if (error_from([&] { proxy.all_gather()(std::span(mine).first(size), all, 60s); })) return;
      ::send(socket_.get(), all.data(), all.size(), MSG_NOSIGNAL);
    }
  });
}

ChildRank::~ChildRank() {
  if (pid_ == 0) return;
  signal(SIGKILL);
  wait();
}

void ChildRank::signal(int number) const { ::kill(pid_, number); }

int ChildRank::wait() {
  int status = 0;
  ::waitpid(std::exchange(pid_, 0), &status, 0);
  return status;
}

int ChildRank::run(std::string_view backend, std::string_view calls, std::string_view node) {
  is_child = true;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (!node.empty()) ::setenv("USERBUFFERS_NODE_ID", std::string(node).c_str(), 1);
  const bool on_gpu = backend == "cuda";
  const auto gather = [](auto mine, auto all, auto /*timeout*/) {
    if (::send(STDIN_FILENO, mine.data(), mine.size(), MSG_NOSIGNAL) < 0 ||
        std::cmp_not_equal(::recv(STDIN_FILENO, all.data(), all.size(), 0), all.size())) {
      throw std::runtime_error("the test has gone");
    }
  };
  static std::array<Region, 2> regions;  // They are destroyed after CUDA has ended.
  auto& manager = UserBuffersManager::initialize(callback_bootstrap(2, 3, gather),
                                                 {.backend = on_gpu ? Backend::cuda : Backend::host,
                                                  .device = Device::local_rank(),
                                                  .heap_size = 8 << 20});
  static Communicator comm(manager);
  for (Region& region : regions) region = manager.allocate(message.bytes());
  const Bytes input = message.input(2);
  if (on_gpu) {
    gpu::select(manager.device());
    gpu::copy(regions[0].data(), input.data(), input.size(), {});
  } else {
    std::ranges::copy(input, static_cast<std::byte*>(regions[0].data()));
  }
  for (int left = std::stoi(std::string(calls)); left > 0; --left) {
    comm.all_reduce(regions[0].data(), regions[1].data(), message.count, message.type);
    comm.synchronize();
  }
  return 0;
}

}  // namespace ub::test
