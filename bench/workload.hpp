#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <userbuffers/experts.hpp>
#include <userbuffers/rms_norm.hpp>
#include <userbuffers/types.hpp>

#include "collectives/traits.hpp"

namespace ub::bench {

using detail::Holds;
using detail::Operation;
using detail::Size;

/// A dispatch and a combine are timed together, so both have the name "moe".
std::string operation_name(Operation operation);
/// Indexed by Operation.
std::vector<std::string> operation_names();

inline bool is_moe(Operation operation) { return traits_of(operation).size == Size::tokens; }
inline bool takes_op(Operation operation) { return traits_of(operation).takes_op(); }
/// The rows of `moe` are a rank's tokens.
inline bool takes_rows(Operation operation) {
  return traits_of(operation).size == Size::rows || is_moe(operation);
}
inline bool has_root(Operation operation) { return traits_of(operation).has_root(); }
inline bool is_barrier(Operation operation) { return traits_of(operation).size == Size::none; }
inline bool is_norm(Operation operation) {
  return traits_of(operation).size == Size::rows && traits_of(operation).reduces();
}
inline bool has_parts(Operation operation) {
  return traits_of(operation).has_parts() && !is_moe(operation);
}
/// `sendrecv`, in which each rank sends to the next.
inline bool is_ring(Operation operation) {
  return traits_of(operation).size == Size::counts && !has_parts(operation);
}
/// Whether what a rank gets from a peer is meant for that rank alone.
inline bool is_pairwise(Operation operation) {
  return is_ring(operation) || (has_parts(operation) && traits_of(operation).has(Holds::per_peer));
}
inline bool has_in_place_form(Operation operation) {
  return !is_barrier(operation) && !is_pairwise(operation) && !is_moe(operation);
}

/// nccl-tests' names, indexed by DataType.
inline const std::vector<std::string>& type_names() {
  static const std::vector<std::string> names{"float",  "half",  "bfloat16",
                                              "double", "int32", "int64"};
  return names;
}

struct NormOptions {
  std::size_t hidden = 4096;
  Quantization quantization = Quantization::none;
  ScaleLayout scale_layout = ScaleLayout::row_major;
  bool sharded_residual = false;

  /// The elements that share a scale. 0 where no scales are written.
  [[nodiscard]] std::size_t group_size() const;
};

struct ExpertOptions {
  static constexpr std::size_t default_hidden = 7168;

  int experts = 256;
  int top_k = 8;
};

/// One row of the table, as one rank sees it.
struct Workload {
  Operation operation{};
  DataType type{};
  ReduceOp op{};
  int root = -1;
  int rank = 0;
  int world_size = 1;
  NormOptions norm{};
  ExpertOptions moe{};
  /// The elements of one part, where all ranks' parts are equal. Otherwise those of the whole.
  std::size_t count = 0;

  /// With the largest count that fits in `size` bytes. Parts other than rows are multiples of 16
  /// bytes, as they are in nccl-tests.
  [[nodiscard]] Workload with_size(std::size_t size) const;

  [[nodiscard]] bool is_norm() const { return bench::is_norm(operation); }
  [[nodiscard]] bool has_parts() const { return bench::has_parts(operation); }
  [[nodiscard]] bool has_equal_parts() const {
    return has_parts() && traits_of(operation).size == Size::count;
  }
  /// The `_v` forms. Their parts grow as 1 : 2 : 3 and so on.
  [[nodiscard]] bool has_uneven_parts() const {
    return has_parts() && traits_of(operation).size == Size::counts;
  }
  /// Of the larger buffer.
  [[nodiscard]] std::size_t bytes() const {
    return size_in_bytes(type, count) * (has_equal_parts() ? world_size : 1);
  }
  /// A rank's smaller buffer, in bytes of the larger one. The whole, where there are no parts.
  struct Part {
    std::size_t offset;
    std::size_t bytes;
  };
  [[nodiscard]] Part part(int owner) const;
  [[nodiscard]] std::size_t rows() const { return count / norm.hidden; }
  [[nodiscard]] ExpertLayout layout() const { return {rows(), moe.experts, moe.top_k}; }
  [[nodiscard]] int next_rank() const { return (rank + 1) % world_size; }
  [[nodiscard]] int previous_rank() const { return (rank + world_size - 1) % world_size; }
  /// Of a copy that reads and writes as much as the call's input and output have together.
  [[nodiscard]] std::size_t copy_bytes() const;
  /// busbw over algbw.
  [[nodiscard]] double bus_factor() const;

  /// "none" where the operation has none.
  [[nodiscard]] std::string type_name() const;
  [[nodiscard]] std::string op_name() const;
};

/// From -7 to 7, and unrelated to its neighbours in `index` and in `rank`, which is below 16.
int small_integer(int rank, std::size_t index);

/// A rank's input, and the right output. The values are small integers, whose sum is exact in every
/// type and order, so one answer holds for every library.
class Pattern {
 public:
  Pattern(DataType type, ReduceOp op, int rank, int world_size);

  /// One whose right output is the input of `rank`.
  static Pattern copy_of(DataType type, int rank);

  void fill(std::span<std::byte> input) const;

  /// `may_round_early` admits the error of a library that scales each term of an average.
  /// `output` starts `offset` bytes into the whole.
  [[nodiscard]] std::size_t count_wrong(std::span<const std::byte> output, bool may_round_early,
                                        std::size_t offset = 0) const;

 private:
  DataType type_;
  ReduceOp op_;
  std::vector<std::byte> input_;
  std::vector<std::byte> output_;
};

}  // namespace ub::bench
