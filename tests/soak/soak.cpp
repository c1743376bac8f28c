#include <iostream>

#include "base/format.hpp"
#include "soak/footprint.hpp"
#include "soak/job.hpp"
#include "soak/mix.hpp"
#include "soak/runs.hpp"

namespace ub::soak {
namespace {

constexpr int stretches = 10;

/// CUDA's driver 580 never frees this much for each graph that has held a user object, also in a
/// program of CUDA's calls alone.
constexpr std::size_t kept_by_the_driver = 208;

struct Sample : Footprint {
  std::size_t graphs;

  /// UCX and CUDA add to their pools on the way, by a few mappings. Resident and GPU memory are
  /// only shown, since shared pages and other programs count in them.
  [[nodiscard]] bool has_outgrown(const Sample& first) const {
    const std::size_t drivers_kib = (graphs - first.graphs) * kept_by_the_driver >> 10;
    return allocated_kib > first.allocated_kib + drivers_kib + 1024 ||
           mappings > first.mappings + 8 || descriptors > first.descriptors;
  }
};

void run_rank(const Plan& plan, std::uint64_t calls, const Bootstrap& bootstrap, Post& post) {
  const test::Rank rank(plan.world, bootstrap.rank(), [&] { return bootstrap; });
  Mix mix(rank, plan.seed, plan.timeout, post.activity);
  const auto start = Clock::now();
  std::optional<Sample> first;
  for (int stretch = 1; stretch <= stretches; ++stretch) {
    while (post.calls < calls * stretch / stretches) post.calls += mix.step(true);
    mix.check_heap();
    const Sample now{Footprint::of_this_process(rank.on_gpu()), mix.graphs()};
    rank.barrier();  // No peer has left yet, and closed a connection.
    if (rank.index() == 0) {
      const std::chrono::duration<double> time = Clock::now() - start;
      std::cout << fmt::format("  {:>12} {:>9.1f} {:>11} {:>13} {:>9} {:>12} {:>9} {:>9}\n",
                               post.calls.load(), time.count(), now.allocated_kib,
                               now.resident_kib >> 10, now.mappings, now.descriptors, now.graphs,
                               now.gpu_mib);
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
