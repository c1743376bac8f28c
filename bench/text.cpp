
#include <algorithm>
#include <iostream>
#include <sstream>
#include <utility>

#include <userbuffers/version.hpp>

#include "base/format.hpp"
#include "base/names.hpp"
#include "results.hpp"

namespace ub::bench {
namespace {

void print(const std::string& line) { std::cout << line << '\n' << std::flush; }

void print_comment(const std::string& text) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) print("# " + line);
}

// A call over rows has no root, and its rows take that column.
std::string_view fifth_name(const Flags& flags) {
  return takes_rows(flags.operation) ? "rows" : "root";
}
std::string fifth_value(const Workload& work) {
  return takes_rows(work.operation) ? std::to_string(work.rows()) : std::to_string(work.root);
}

bool compares_fifth(const Flags& flags) {
  return takes_rows(flags.operation) || has_root(flags.operation);
}

std::size_t width_of(const Implementation& implementation) {
  return std::max<std::size_t>(implementation.name.size(), 12);
}

void print_compared_row(const Report& report, const Row& row, Report::Placement placement) {
  std::string line = fmt::format("# {:>10} {:>9} {:>6}", row.work.bytes(), row.work.type_name(),
                                 row.work.op_name());
  if (compares_fifth(report.flags)) line += fmt::format(" {:>6}", fifth_value(row.work));
  for (std::size_t i = 0; i < row.results.size(); ++i) {
    const std::optional<Timing>& timing = row.results[i].*placement;
    const std::string_view flag = timing && timing->wrong.value_or(0) > 0 ? "WRONG " : "";
    line +=
        fmt::format(" {:>{}}", timing ? fmt::format("{}{:.2f}", flag, timing->microseconds) : "-",
                    width_of(report.baselines.implementations[i]));
  }
  const auto over = [&](const Rival& rival) {
    const auto ratio = report.speed_up(row, placement, rival);
    return ratio ? fmt::format("{:.2f}", *ratio) : "-";
  };
  line += fmt::format(" {:>9}", over(any_peer));
  if (report.flags.is_norm()) line += fmt::format(" {:>13}", over(unfused));
  print(line);
}

void print_comparison(const Report& report, Report::Placement placement, std::string_view title) {
  print(fmt::format("#\n# {}: microseconds a call, and the fastest peer's time over ours", title));
  std::string line = fmt::format("# {:>10} {:>9} {:>6}", "size", "type", "redop");
  if (compares_fifth(report.flags)) line += fmt::format(" {:>6}", fifth_name(report.flags));
  for (const Implementation& implementation : report.baselines.implementations) {
    line += fmt::format(" {:>{}}", implementation.name, width_of(implementation));
  }
  print(line + "  speed-up" + (report.flags.is_norm() ? "  over-unfused" : ""));
  for (const Row& row : report.rows) print_compared_row(report, row, placement);
  const auto print_summary = [&](const Rival& rival, const std::string& over) {
    if (const auto summary = report.summarize(placement, rival)) {
      print(fmt::format("# {} speed-up{}: geometric mean {:.2f}, least {:.2f}", title, over,
                        summary->geometric_mean, summary->least));
    }
  };
  print_summary(any_peer, "");
  for (const Rival& rival : report.rivals()) {
    print_summary(rival, fmt::format(" over {}", rival.name));
  }
}

void print_tails(const Report& report) {
  bool has_title = false;
  for (const Row& row : report.rows) {
    std::string line;
    for (std::size_t i = 0; i < row.results.size(); ++i) {
      const std::optional<Timing>& timing = row.results[i].out_of_place;
      if (!timing || !timing->tail) continue;
      line += fmt::format("  {} {:.2f}", report.baselines.implementations[i].name, *timing->tail);
    }
    if (line.empty()) continue;
    if (!std::exchange(has_title, true)) {
      print("#\n# out-of-place: microseconds a call, in the batch at the 99th percentile");
    }
    print(fmt::format("# {:>10} {:>9}{}", row.work.bytes(), row.work.type_name(), line));
  }
}

}  // namespace

void print_head(const Report& report) {
  const Flags& flags = report.flags;
  print(fmt::format("# ub-bench {}: {} on {} ranks, buffers {} the heap{}", version(),
                    flags.collective(), report.world_size,
                    flags.memory == Memory::heap ? "in" : "outside",
                    flags.memory == Memory::registered ? ", with registered inputs" : ""));
  if (flags.is_norm()) {
    print(fmt::format("# norm: hidden {}, quantize {}, scale layout {}, {} residual",
                      flags.norm.hidden, detail::name_of(flags.norm.quantization),
                      detail::name_of(flags.norm.scale_layout),
                      flags.norm.sharded_residual ? "sharded" : "whole"));
  }
  if (is_moe(flags.operation)) {
    print(fmt::format("# moe: a dispatch and a combine, hidden {}, top-{} of {} experts at random",
                      flags.norm.hidden, flags.moe.top_k, flags.moe.experts));
  }
  print(fmt::format("# time: the slowest rank's median of {} {} of {} calls, after {} to warm up",
                    flags.samples(), flags.replays > 0 ? "graph replays" : "batches",
                    flags.iterations, flags.warm_up));
  if (flags.rotation > 1) print(fmt::format("# calls rotate over {} buffers", flags.rotation));
  if (flags.before != Before::nothing) {
    print(fmt::format("# each time includes a {} before the call",
                      flags.before == Before::gemm ? "GEMM" : "small kernel"));
  }
  print(fmt::format("# start-up: {:.1f} ms, and {:.1f} MiB beside the heap",
                    report.start_up_milliseconds,
                    static_cast<double>(report.fixed_memory) / (1 << 20)));
  print_comment(report.path);
  for (const std::string& note : report.baselines.notes) print_comment(note);
  print(fmt::format("#\n#{:51}{:^34}{:^34}", "", "out-of-place", "in-place"));
  const std::string names =
      fmt::format(" {:>9} {:>7} {:>7} {:>7}", "time", "algbw", "busbw", "#wrong");
  const std::string units = fmt::format(" {:>9} {:>7} {:>7} {:>7}", "(us)", "(GB/s)", "(GB/s)", "");
  print(fmt::format("#{:>11} {:>13} {:>9} {:>7} {:>7}{}{}", "size", "count", "type", "redop",
                    fifth_name(flags), names, names));
  print(fmt::format("#{:>11} {:>13} {:25}{}{}", "(B)", "(elements)", "", units, units));
}

void print_row(const Row& row) {
  std::string line =
      fmt::format("{:>12} {:>13} {:>9} {:>7} {:>7}", row.work.bytes(), row.work.count,
                  row.work.type_name(), row.work.op_name(), fifth_value(row.work));
  for (const auto& timing : {row.results.front().out_of_place, row.results.front().in_place}) {
    if (!timing) {
      line += fmt::format(" {0:>9} {0:>7} {0:>7} {0:>7}", "N/A");
      continue;
    }
    line +=
        fmt::format(" {:>9.2f} {:>7.2f} {:>7.2f} {:>7}", timing->microseconds,
                    Report::algorithm_bandwidth(row, *timing), Report::bus_bandwidth(row, *timing),
                    timing->wrong ? std::to_string(*timing->wrong) : "N/A");
  }
  print(line);
}

void print_foot(const Report& report) {
  double bandwidths = 0;
  int timings = 0;
  for (const Row& row : report.rows) {
    for (const auto& timing : {row.results.front().out_of_place, row.results.front().in_place}) {
      if (!timing) continue;
      bandwidths += Report::bus_bandwidth(row, *timing);
      ++timings;
    }
  }
  if (report.flags.check) {
    print(fmt::format("# Out of bounds values : {} {}", report.wrong(),
                      report.wrong() == 0 ? "OK" : "FAILED"));
  }
  print(fmt::format("# Avg bus bandwidth    : {:.4g}", bandwidths / timings));
  print_tails(report);
  if (!report.flags.compare) return;
  if (is_barrier(report.flags.operation)) {
    return print_comparison(report, &Result::out_of_place, "barrier");
  }
  print_comparison(report, &Result::out_of_place, "out-of-place");
  if (has_in_place_form(report.flags.operation)) {
    print_comparison(report, &Result::in_place, "in-place");
  }
}

}  // namespace ub::bench
