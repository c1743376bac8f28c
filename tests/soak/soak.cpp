#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <iterator>

#include "base/format.hpp"
#include "soak/job.hpp"
#include "soak/mix.hpp"
#include "soak/runs.hpp"
#include "support/expectations.hpp"
#include "support/gpu.hpp"

namespace ub::soak {
namespace {

constexpr int stretches = 10;

/// CUDA's driver 580 never frees this much for each graph that has held a user object, also in a
/// program of CUDA's calls alone.
constexpr std::size_t kept_by_the_driver = 208;

/// Of this process. What is resident is only shown, since shared pages count once they are touched.
struct Footprint {
  std::size_t graphs;
  std::size_t allocated_kib = 0;
  std::size_t mappings = 0;
  std::size_t descriptors = test::open_descriptors();
  std::size_t resident_mib = 0;

  explicit Footprint(std::size_t graphs_so_far) : graphs(graphs_so_far) {
    const struct mallinfo2 info = ::mallinfo2();
    allocated_kib = (info.uordblks + info.hblkhd) >> 10;
    std::ifstream maps("/proc/self/maps");
    mappings = std::count(std::istreambuf_iterator(maps), {}, '\n');
    std::ifstream("/proc/self/statm") >> resident_mib >> resident_mib;
    resident_mib = resident_mib * ::sysconf(_SC_PAGESIZE) >> 20;
  }

  /// UCX and CUDA add to their pools on the way, by a few mappings.
  [[nodiscard]] bool has_outgrown(const Footprint& first) const {
    const std::size_t drivers_kib = (graphs - first.graphs) * kept_by_the_driver >> 10;
    return allocated_kib > first.allocated_kib + drivers_kib + 1024 ||
           mappings > first.mappings + 8 || descriptors > first.descriptors;
  }
};

void run_rank(const Plan& plan, std::uint64_t calls, const Bootstrap& bootstrap, Post& post) {
  const test::Rank rank(plan.world, bootstrap.rank(), [&] { return bootstrap; });
  Mix mix(rank, plan.seed, plan.timeout, post.activity);
  const auto start = Clock::now();
  std::optional<Footprint> first;
  for (int stretch = 1; stretch <= stretches; ++stretch) {
    while (post.calls < calls * stretch / stretches) post.calls += mix.step(true);
    mix.check_heap();
    const Footprint now(mix.graphs());
    // It is only shown, since other programs count too.
    const std::size_t gpu_mib = rank.on_gpu() ? test::gpu::used_bytes() >> 20 : 0;
    rank.barrier();  // No peer has left yet, and closed a connection.
    if (rank.index() == 0) {
      const std::chrono::duration<double> time = Clock::now() - start;
      std::cout << fmt::format("  {:>12} {:>9.1f} {:>11} {:>13} {:>9} {:>12} {:>9} {:>9}\n",
                               post.calls.load(), time.count(), now.allocated_kib, now.resident_mib,
                               now.mappings, now.descriptors, now.graphs, gpu_mib);
    }
    if (!first) first = now;
    if (now.has_outgrown(*first)) throw std::logic_error("memory, mappings or descriptors grow");
  }
}

}  // namespace

bool soak(const Plan& plan, std::uint64_t calls) {
  std::cout << fmt::format("# {:>12} {:>9} {:>11} {:>13} {:>9} {:>12} {:>9} {:>9}\n", "calls",
                           "seconds", "malloc KiB", "resident MiB", "mappings", "descriptors",
                           "graphs", "GPU MiB");
  Job job(plan.world.size,
          [&](const Bootstrap& bootstrap, Post& post) { run_rank(plan, calls, bootstrap, post); });
  bool is_well = true;
  for (int rank = 0; rank < plan.world.size; ++rank) {
    job.wait([&] { return job.status(rank).has_value(); }, Clock::time_point::max());
    const Post& post = job.post(rank);
    if (job.status(rank) == 0 && !post.has_failed) continue;
    is_well = false;
    std::cout << fmt::format("rank {} failed after {} calls: {}\n", rank, post.calls.load(),
                             post.has_failed ? post.message.str() : "it ended abnormally");
  }
  if (is_well) std::cout << job.post(0).calls << " calls on each rank, none wrong\n";
  return is_well;
}

}  // namespace ub::soak
