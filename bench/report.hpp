#pragma once

#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "measure.hpp"

namespace ub::bench {

/// A whole run.
struct Report {
  const Flags& flags;
  const Field& field;
  int world_size = 0;
  std::string backend;
  std::string path;  ///< The manager's description.
  std::vector<Row> rows;

  /// Wrong elements of all contenders.
  [[nodiscard]] std::uint64_t wrong() const;
  /// In GB/s.
  [[nodiscard]] static double algorithm_bandwidth(const Row& row, const Timing& timing);
  [[nodiscard]] double bus_bandwidth(const Row& row, const Timing& timing) const;

  using Placement = std::optional<Timing> Result::*;
  /// The faster peer's time over ours, where a peer ran.
  [[nodiscard]] std::optional<double> speed_up(const Row& row, Placement placement) const;

  struct Summary {
    double geometric_mean = 0;
    double least = 0;
  };
  [[nodiscard]] std::optional<Summary> summarize(Placement placement) const;
};

// nccl-tests' table. Every other line starts with '#'.
void print_head(const Report& report);
void print_row(const Report& report, const Row& row);
void print_foot(const Report& report);

void write_json(const Report& report, std::ostream& out);

}  // namespace ub::bench
