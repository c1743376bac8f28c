#include <fmt/core.h>

#include <iostream>
#include <sstream>

#include <userbuffers/version.hpp>

#include "base/names.hpp"
#include "report.hpp"

namespace ub::bench {
namespace {

void print(const std::string& line) { std::cout << line << '\n' << std::flush; }

void print_comment(const std::string& text) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) print("# " + line);
}

std::string type_of(const Row& row) { return type_names()[static_cast<int>(row.work.type)]; }

void print_comparison(const Report& report, Report::Placement placement, std::string_view title) {
  print(fmt::format("#\n# {}: microseconds a call, and the faster peer's time over ours", title));
  std::string line = fmt::format("# {:>10} {:>9} {:>6}", "size", "type", "redop");
  for (const Contender& contender : report.field.contenders) {
    line += fmt::format(" {:>12}", contender.name);
  }
  print(line + "  speed-up");
  for (const Row& row : report.rows) {
    line = fmt::format("# {:>10} {:>9} {:>6}", row.work.bytes(), type_of(row),
                       detail::name_of(row.work.op));
    for (const Result& result : row.results) {
      const std::optional<Timing>& timing = result.*placement;
      const std::string_view flag = timing && timing->wrong.value_or(0) > 0 ? "WRONG " : "";
      line += fmt::format(" {:>12}",
                          timing ? fmt::format("{}{:.2f}", flag, timing->microseconds) : "-");
    }
    const auto ratio = report.speed_up(row, placement);
    print(line + fmt::format(" {:>9}", ratio ? fmt::format("{:.2f}", *ratio) : "-"));
  }
  if (const auto summary = report.summarize(placement)) {
    print(fmt::format("# {} speed-up: geometric mean {:.2f}, least {:.2f}", title,
                      summary->geometric_mean, summary->least));
  }
}

}  // namespace

void print_head(const Report& report) {
  const Flags& flags = report.flags;
  print(fmt::format("# ub-bench {}: {} on {} ranks, buffers {} the heap", version(),
                    flags.collective, report.world_size, flags.outside_heap ? "outside" : "in"));
  print(fmt::format("# time: the slowest rank's median of {} {} of {} calls, after {} to warm up",
                    flags.samples(), flags.replays > 0 ? "graph replays" : "batches",
                    flags.iterations, flags.warm_up));
  print_comment(report.path);
  for (const std::string& note : report.field.notes) print_comment(note);
  print(fmt::format("#\n#{:51}{:^34}{:^34}", "", "out-of-place", "in-place"));
  const std::string names =
      fmt::format(" {:>9} {:>7} {:>7} {:>7}", "time", "algbw", "busbw", "#wrong");
  const std::string units = fmt::format(" {:>9} {:>7} {:>7} {:>7}", "(us)", "(GB/s)", "(GB/s)", "");
  print(fmt::format("#{:>11} {:>13} {:>9} {:>7} {:>7}{}{}", "size", "count", "type", "redop",
                    "root", names, names));
  print(fmt::format("#{:>11} {:>13} {:25}{}{}", "(B)", "(elements)", "", units, units));
}

void print_row(const Report& report, const Row& row) {
  std::string line = fmt::format("{:>12} {:>13} {:>9} {:>7} {:>7}", row.work.bytes(),
                                 row.work.count, type_of(row), detail::name_of(row.work.op), -1);
  for (const auto& timing : {row.results.front().out_of_place, row.results.front().in_place}) {
    if (!timing) continue;
    line +=
        fmt::format(" {:>9.2f} {:>7.2f} {:>7.2f} {:>7}", timing->microseconds,
                    Report::algorithm_bandwidth(row, *timing), report.bus_bandwidth(row, *timing),
                    timing->wrong ? std::to_string(*timing->wrong) : "N/A");
  }
  print(line);
}

void print_foot(const Report& report) {
  double bandwidths = 0;
  for (const Row& row : report.rows) {
    for (const auto& timing : {row.results.front().out_of_place, row.results.front().in_place}) {
      if (timing) bandwidths += report.bus_bandwidth(row, *timing);
    }
  }
  if (report.flags.check) {
    print(fmt::format("# Out of bounds values : {} {}", report.wrong(),
                      report.wrong() == 0 ? "OK" : "FAILED"));
  }
  print(fmt::format("# Avg bus bandwidth    : {:.4g}",
                    bandwidths / 2 / static_cast<double>(report.rows.size())));
  if (!report.flags.compare) return;
  print_comparison(report, &Result::out_of_place, "out-of-place");
  print_comparison(report, &Result::in_place, "in-place");
}

}  // namespace ub::bench
