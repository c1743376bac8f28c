#include "soak/recovery/growth.hpp"

#include <algorithm>
#include <array>
#include <iostream>
#include <string>
#include <vector>

#include "base/format.hpp"

namespace ub::soak {
namespace {

struct Figure {
  std::string_view name;
  std::size_t Footprint::* member;
  /// For the pools of malloc, UCX and CUDA, which fill on the way.
  std::size_t slack;
  std::size_t slack_on_gpu;
};

constexpr std::array<Figure, 6> figures{{{"descriptors", &Footprint::descriptors, 0, 0},
                                         {"threads", &Footprint::threads, 0, 0},
                                         {"mappings", &Footprint::mappings, 8, 8},
                                         {"malloc KiB", &Footprint::allocated_kib, 256, 2048},
                                         {"resident KiB", &Footprint::resident_kib, 4096, 32768},
                                         {"GPU MiB", &Footprint::gpu_mib, 0, 16}}};

std::vector<std::size_t> sorted(std::span<const Footprint> samples, const Figure& figure) {
  std::vector<std::size_t> values;
  for (const Footprint& sample : samples) values.push_back(sample.*figure.member);
  std::ranges::sort(values);
  return values;
}

}  // namespace

// The first quarter is for pools to fill. Clean-up in the background can raise any one sample, so a
// figure has grown only if the whole last quarter is above the median of the second.
bool stays_flat(int rank, std::span<const Footprint> samples) {
  const std::size_t quarter = samples.size() / 4;
  if (quarter < 2) {
    std::cout << fmt::format("rank {} was measured too seldom to show a leak\n", rank);
    return true;
  }
  const bool on_gpu = samples.front().gpu_mib != 0;
  bool is_flat = true;
  std::cout << fmt::format("rank {}, spared and measured after {} recoveries:\n", rank,
                           samples.size());
  for (const Figure& figure : figures) {
    const std::size_t early = sorted(samples.subspan(quarter, quarter), figure)[quarter / 2];
    const std::size_t late = sorted(samples.last(quarter), figure).front();
    const bool has_grown = late > early + (on_gpu ? figure.slack_on_gpu : figure.slack);
    is_flat &= !has_grown;
    if (late == 0) continue;
    std::cout << fmt::format("  {:<13} {:>8} early {:>8} late{}\n", figure.name, early, late,
                             has_grown ? ", which is a leak" : "");
  }
  return is_flat;
}

}  // namespace ub::soak
