// Times suspend and resume beside a start-up, and measures what a sleeping rank holds. After each
// sleep it replays a graph from before the first, and checks its sums. It runs under mpirun.

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <memory>
#include <vector>

#include <userbuffers/mpi.hpp>
#include <userbuffers/userbuffers.hpp>

#include "base/fail.hpp"
#include "platform.hpp"

namespace ub::bench {
namespace {

constexpr int sleeps = 100;
constexpr int start_ups = 5;
constexpr std::size_t large_count = 1 << 20;
constexpr std::size_t small_count = 1 << 10;

/// Those of the slowest rank.
double milliseconds_of(const std::function<void()>& work) {
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  work();
  double time = (MPI_Wtime() - start) * 1000;
  MPI_Allreduce(MPI_IN_PLACE, &time, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return time;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// What this rank and its GPU have in use, while no rank does anything.
struct Holdings {
  double device_mib;
  std::ptrdiff_t descriptors;
  std::ptrdiff_t mappings;

  static Holdings now(Platform& platform) {
    finish_freeing();
    MPI_Barrier(MPI_COMM_WORLD);
    std::ifstream maps("/proc/self/maps");
    const Holdings holdings{static_cast<double>(platform.used_device_bytes()) / (1 << 20),
                            std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}),
                            std::count(std::istreambuf_iterator<char>(maps), {}, '\n')};
    MPI_Barrier(MPI_COMM_WORLD);
    return holdings;
  }
};

struct Server {
  UserBuffersManager manager{mpi_bootstrap(MPI_COMM_WORLD), {.device = Device::local_rank()}};
  Communicator comm{manager};
};

/// A large sum in the heap, and a small one over its start.
class Step {
 public:
  Step(Server& server, Platform& platform)
      : server_(server),
        platform_(platform),
        region_(server.manager.allocate(large_count * sizeof(float), platform.stream())),
        replay_(platform.capture([this] {
          for (const std::size_t count : {large_count, small_count}) {
            server_.comm.all_reduce(region_.data(), region_.data(), count, DataType::f32,
                                    platform_.stream());
          }
        })) {}

  void load(int number) {
    const std::vector values(large_count, static_cast<float>(number + server_.comm.rank()));
    platform_.upload(region_.data(), std::as_bytes(std::span(values)));
  }

  void replay_and_check(int number) {
    replay_();
    server_.comm.synchronize(platform_.stream());
    const int ranks = server_.comm.world_size();
    const int sum = ranks * number + ranks * (ranks - 1) / 2;
    std::vector expected(large_count, static_cast<float>(sum));
    std::fill_n(expected.begin(), small_count, static_cast<float>(sum * ranks));
    std::vector<float> found(large_count);
    platform_.download(std::as_writable_bytes(std::span(found)), region_.data());
    if (found != expected) detail::fail(ErrorCode::system, "a wrong sum after sleep {}", number);
  }

 private:
  Server& server_;
  Platform& platform_;
  Region region_;
  Platform::Work replay_;
};

void run() {
  std::unique_ptr<Server> server;
  const double first_start_up = milliseconds_of([&] { server = std::make_unique<Server>(); });
  const std::unique_ptr<Platform> platform = make_platform(server->manager);
  {
    Step warm_up(*server, *platform);  // What CUDA takes for a first graph is not the library's.
    warm_up.load(0);
    warm_up.replay_and_check(0);
  }
  std::vector<double> starts;
  Holdings without{};
  while (starts.size() < start_ups) {
    server.reset();
    without = Holdings::now(*platform);
    starts.push_back(milliseconds_of([&] { server = std::make_unique<Server>(); }));
  }

  Step step(*server, *platform);
  const Holdings awake = Holdings::now(*platform);
  std::vector<Holdings> asleep;
  std::array<std::vector<double>, 2> suspends;
  std::array<std::vector<double>, 2> resumes;
  for (int number = 0; number < sleeps; ++number) {
    const int discards = number % 2;
    if (discards == 0) step.load(number);
    suspends[discards].push_back(milliseconds_of(
        [&] { server->manager.suspend(discards != 0 ? Contents::discard : Contents::keep); }));
    asleep.push_back(Holdings::now(*platform));
    resumes[discards].push_back(milliseconds_of([&] { server->manager.resume(); }));
    if (discards != 0) step.load(number);
    step.replay_and_check(number);
  }
  if (server->manager.rank() != 0) return;

  std::cout << fmt::format(
      "# {} sleeps of {} ranks, with right sums after each. Milliseconds on the slowest rank:\n"
      "start-up: {:.1f} for the first, and then {:.1f} in the median\n"
      "contents kept: suspend {:.1f}, resume {:.1f}\n"
      "contents discarded: suspend {:.1f}, resume {:.1f}\n"
      "# {:<22} {:>20} {:>12} {:>9}\n",
      sleeps, server->manager.world_size(), first_start_up, median(starts), median(suspends[0]),
      median(resumes[0]), median(suspends[1]), median(resumes[1]), "rank 0", "MiB used on its GPU",
      "descriptors", "mappings");
  const auto print = [](std::string_view when, const Holdings& held) {
    std::cout << fmt::format("  {:<22} {:>20.1f} {:>12} {:>9}\n", when, held.device_mib,
                             held.descriptors, held.mappings);
  };
  print("with no manager", without);
  print("awake", awake);
  print("in the second sleep", asleep[1]);
  print("in the last sleep", asleep.back());
}

}  // namespace
}  // namespace ub::bench

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    ub::bench::run();
  } catch (const std::exception& error) {
    std::cerr << "ub-sleep-bench: " << error.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
