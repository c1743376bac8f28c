#pragma once

#include <cstddef>
#include <string>
#include <variant>
#include <vector>

#include <userbuffers/types.hpp>

namespace ub::bench {

struct Flags {
  std::string collective;
  std::vector<std::size_t> sizes;  ///< In bytes, rising.
  std::vector<DataType> types;
  std::vector<ReduceOp> ops;
  int iterations = 20;
  int warm_up = 5;
  int replays = 0;  ///< 0: no graph.
  bool check = true;
  bool compare = false;
  bool outside_heap = false;
  std::string json_path;

  /// How often the iterations are timed.
  [[nodiscard]] int samples() const { return replays > 0 ? replays : 5; }
};

/// The flags, or an exit status. Help and errors are printed only where `is_speaker`.
std::variant<Flags, int> parse_flags(int argc, char** argv, bool is_speaker);

}  // namespace ub::bench
