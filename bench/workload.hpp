#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <vector>

#include <userbuffers/experts.hpp>
#include <userbuffers/rms_norm.hpp>
#include <userbuffers/types.hpp>

#include "collectives/traits.hpp"
#include "pattern.hpp"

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
inline bool has_parts(Operation operation) { return traits_of(operation).has_parts(); }
/// `sendrecv`, in which each rank sends to the next.
inline bool is_ring(Operation operation) {
  return traits_of(operation).size == Size::counts && !has_parts(operation);
}
/// Whether what a rank gets from a peer is meant for that rank alone.
inline bool is_pairwise(Operation operation) {
  return is_ring(operation) || traits_of(operation).has(Holds::per_peer);
}
inline bool has_in_place_form(Operation operation) {
  return !is_barrier(operation) && !is_pairwise(operation) && !is_moe(operation);
}

/// nccl-tests' names, indexed by DataType. A type that it lacks has an empty one.
inline const std::vector<std::string>& type_names() {
  static const std::vector<std::string> names{"float", "half", "bfloat16", "double", "int32",
                                              "int64", "int8", "uint8",    "f8e4m3", "f8e5m2",
                                              "",      "",     "uint32",   "uint64"};
  return names;
}

/// nccl-tests' names, indexed by ReduceOp.
inline constexpr std::array op_names{"sum", "avg", "min", "max", "prod", "mulsum"};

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
  [[nodiscard]] CallOptions options() const { return {.op = op, .scale = scale_of(op)}; }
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

}  // namespace ub::bench
