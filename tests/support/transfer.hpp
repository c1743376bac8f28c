#pragma once

#include <array>
#include "support/trial.hpp"

namespace ub::test {

enum class Operation {
  reduce_scatter,
  all_gather,
  broadcast,
  all_gather_rows,
  reduce,
  gather,
  scatter,
  all_gather_v,
  reduce_scatter_v,
};

inline constexpr std::array transfer_operations{
    Operation::reduce_scatter,  Operation::all_gather,   Operation::broadcast,
    Operation::all_gather_rows, Operation::reduce,       Operation::gather,
    Operation::scatter,         Operation::all_gather_v, Operation::reduce_scatter_v};

/// One rank's side of any other plain collective, as Trial is of an all-reduce.
class Transfer {
 public:
  /// The message is a rank's part, or one row. The root, the number of rows and the sizes of
  /// uneven parts follow from its seed.
  Transfer(const Rank& rank, UserBuffersManager& manager, Operation operation,
           const Message& message, const Placing& placing = {});

  void load(std::uint64_t data_seed);
  void enqueue(Communicator& comm, int stream_number = 0) const;
  [[nodiscard]] testing::AssertionResult verify() const;
  [[nodiscard]] testing::AssertionResult run(Communicator& comm) const;
  /// For one that is out of place.
  [[nodiscard]] testing::AssertionResult output_is_nan() const;

 private:
  [[nodiscard]] std::size_t part_bytes(int rank) const;
  [[nodiscard]] std::size_t bytes_before(int rank) const;
  [[nodiscard]] Bytes input_of(int rank) const;
  [[nodiscard]] Bytes expected() const;
  [[nodiscard]] bool scatters() const {
    return is(Operation::reduce_scatter) || is(Operation::reduce_scatter_v) ||
           is(Operation::scatter);
  }
  [[nodiscard]] bool is(Operation operation) const { return operation_ == operation; }
  [[nodiscard]] bool has_output() const {
    return rank_->index() == root_ || !(is(Operation::reduce) || is(Operation::gather));
  }

  const Rank* rank_;
  Operation operation_;
  Message message_;
  int root_;
  std::size_t rows_;
  std::uint64_t unevenness_;
  bool in_place_;
  Guarded input_;
  Guarded output_;
  Bytes untouched_;  ///< What the output holds on a rank that has no use for it.
};

}  // namespace ub::test
