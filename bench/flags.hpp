#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "workload.hpp"

namespace ub::bench {

/// What runs before each call, and counts towards its time.
enum class Before { nothing, kernel, gemm };

/// Where the buffers of this library's calls are.
enum class Memory { heap, registered, ordinary };

struct Flags {
  Operation operation{};
  std::vector<std::size_t> sizes;  ///< In bytes, rising.
  std::vector<DataType> types;
  std::vector<ReduceOp> ops;
  std::vector<int> roots;  ///< Only -1, but for a broadcast.
  NormOptions norm;
  ExpertOptions moe{};
  int world_size = 1;
  int iterations = 20;
  int warm_up = 5;
  int batches = 5;
  int replays = 0;   ///< 0: no graph.
  int rotation = 1;  ///< The pairs of buffers that calls take in turn.
  Before before = Before::nothing;
  bool check = true;
  bool compare = false;
  std::vector<std::string> left_out{};  ///< The peers that a comparison does without.
  Memory memory = Memory::heap;
  std::string json_path;

  [[nodiscard]] std::string collective() const { return operation_name(operation); }
  [[nodiscard]] bool is_norm() const { return bench::is_norm(operation); }
  /// Whether a call has an input and an output, and nothing else.
  [[nodiscard]] bool has_one_pair_of_buffers() const {
    return !is_norm() && !is_moe(operation) && !is_barrier(operation);
  }
  /// Of any size and type of the run.
  [[nodiscard]] std::size_t most_rows() const;
  [[nodiscard]] bool leaves_out(const std::string& peer) const {
    return std::ranges::count(left_out, peer) > 0;
  }
  /// Whether inference engines have kernels of their own for the operation.
  [[nodiscard]] bool concerns_engines() const;
  /// How often the iterations are timed.
  [[nodiscard]] int samples() const { return replays > 0 ? replays : batches; }
};

/// Of `ub-bench tune`.
struct TuneFlags {
  std::string path;
  std::optional<DataType> type;
  std::size_t hidden = NormOptions{}.hidden;
  int iterations = 50;
  int batches = 9;
};

/// The flags, or an exit status. Help and errors are printed only where `is_speaker`.
using Command = std::variant<Flags, TuneFlags, int>;
Command parse_flags(int argc, char** argv, int world_size, bool is_speaker);

}  // namespace ub::bench
