#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <userbuffers/types.hpp>

namespace ub::bench {

/// One row of the table.
struct Workload {
  DataType type{};
  ReduceOp op{};
  std::size_t count = 0;

  [[nodiscard]] std::size_t bytes() const { return size_in_bytes(type, count); }
};

/// nccl-tests' names, indexed by DataType.
inline const std::vector<std::string>& type_names() {
  static const std::vector<std::string> names{"float",  "half",  "bfloat16",
                                              "double", "int32", "int64"};
  return names;
}

/// A rank's input, and the right output. The values are small integers, whose sum is exact in every
/// type and order, so one answer holds for every library.
class Pattern {
 public:
  Pattern(DataType type, ReduceOp op, int rank, int world_size);

  void fill(std::span<std::byte> input) const;

  /// `may_round_early` admits the error of a library that scales each term of an average.
  [[nodiscard]] std::size_t count_wrong(std::span<const std::byte> output,
                                        bool may_round_early) const;

 private:
  DataType type_;
  ReduceOp op_;
  std::vector<std::byte> input_;
  std::vector<std::byte> output_;
};

}  // namespace ub::bench
