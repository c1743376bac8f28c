#pragma once

#include <cstddef>
#include <string>
#include <variant>
#include <vector>

#include "workload.hpp"

namespace ub::bench {

struct Flags {
  Operation operation{};
  std::vector<std::size_t> sizes;  ///< In bytes, rising.
  std::vector<DataType> types;
  std::vector<ReduceOp> ops;
  std::vector<int> roots;  ///< Only -1, but for a broadcast.
  NormOptions norm;
  int iterations = 20;
  int warm_up = 5;
  int replays = 0;  ///< 0: no graph.
  bool check = true;
  bool compare = false;
  bool outside_heap = false;
  std::string json_path;

  [[nodiscard]] const std::string& collective() const {
    return operation_names()[static_cast<int>(operation)];
  }
  [[nodiscard]] bool is_norm() const { return operation == Operation::all_reduce_rms_norm; }
  /// How often the iterations are timed.
  [[nodiscard]] int samples() const { return replays > 0 ? replays : 5; }
};

/// The flags, or an exit status. Help and errors are printed only where `is_speaker`.
std::variant<Flags, int> parse_flags(int argc, char** argv, int world_size, bool is_speaker);

}  // namespace ub::bench
