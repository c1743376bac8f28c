// One of four ranks dies. The others get an error that names it, make a new manager among
// themselves, and carry on. mpirun would end them, so this is its own launcher.
//
//     recovery

#include <userbuffers/userbuffers.hpp>

#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <iostream>
#include <string>
#include <vector>

namespace {

constexpr int workers = 4;
constexpr int steps = 10;
constexpr int doomed = 2;

/// `[a][b]` is worker a's socket to worker b.
using Mesh = std::array<std::array<int, workers>, workers>;

/// An engine would gather through its own control plane. `members` are workers, by their new rank.
ub::Bootstrap bootstrap_among(const std::vector<int>& members, int me, const Mesh& mesh) {
  const auto gather = [members, me, sockets = mesh[me]](auto mine, auto all, auto timeout) {
    for (const int peer : members) {
      if (peer != me) ::send(sockets[peer], mine.data(), mine.size(), MSG_NOSIGNAL);
    }
    for (std::byte* to = all.data(); const int peer : members) {
      pollfd ready{sockets[peer], POLLIN, 0};
      if (peer == me) {
        std::ranges::copy(mine, to);
      } else if (::poll(&ready, 1, static_cast<int>(timeout.count())) != 1 ||
                 ::recv(ready.fd, to, mine.size(), 0) != std::ssize(mine)) {
        throw std::runtime_error("worker " + std::to_string(peer) + " does not answer");
      }
      to += mine.size();
    }
  };
  const auto rank = std::ranges::find(members, me) - members.begin();
  return ub::callback_bootstrap(static_cast<int>(rank), static_cast<int>(members.size()), gather);
}

/// Runs from the first step that some member has not finished, and moves `step` along.
void serve(const std::vector<int>& members, int me, const Mesh& mesh, int& step) {
  ub::UserBuffersManager manager(bootstrap_among(members, me, mesh),
                                 {.backend = ub::Backend::host, .heap_size = 1 << 20});
  ub::Communicator comm{manager};
  // A call can succeed on one rank and fail on another, so the survivors may be a step apart.
  int earliest = 0;
  comm.all_reduce(&step, &earliest, 1, ub::DataType::i32, {}, {.op = ub::ReduceOp::min});
  for (step = earliest; step < steps; ++step) {
    if (me == doomed && step == steps / 2) static_cast<void>(std::raise(SIGKILL));
    int sum = me + 1;
    comm.all_reduce(&sum, &sum, 1, ub::DataType::i32);
    if (manager.rank() == 0) std::cout << "step " << step << ": " << sum << '\n' << std::flush;
  }
}

void work(int me, const Mesh& mesh) {
  std::vector<int> members{0, 1, 2, 3};
  for (int step = 0; step < steps;) {
    try {
      serve(members, me, mesh, step);
    } catch (const ub::Error& error) {
      const auto lost = error.rank();
      if (error.code() != ub::ErrorCode::peer_lost || !lost) throw;
      if (me == members[0]) std::cout << error.what() << '\n' << std::flush;
      // Where several can die at once, the control plane has to say who is left.
      members.erase(members.begin() + *lost);
    }
  }
}

}  // namespace

int main() {
  Mesh mesh{};
  for (int a = 0; a < workers; ++a) {
    for (int b = 0; b < a; ++b) {
      std::array<int, 2> ends{};
      if (::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) != 0) return 1;
      mesh[a][b] = ends[0];
      mesh[b][a] = ends[1];
    }
  }
  for (int me = 0; me < workers; ++me) {
    if (::fork() != 0) continue;
    try {
      work(me, mesh);
      return 0;
    } catch (const std::exception& error) {
      std::cerr << error.what() << '\n';
      return 1;
    }
  }
  int finished = 0;
  for (int status = 0; ::wait(&status) > 0;) finished += status == 0 ? 1 : 0;
  std::cout << finished << " of " << workers << " workers finished\n";
  return finished == workers - 1 ? 0 : 1;
}
