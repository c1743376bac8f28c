#pragma once

#include <gtest/gtest.h>

#include "support/guarded.hpp"

namespace ub::test {

/// Where one rank keeps a call's buffers.
struct Placing {
  bool in_place = false;
  bool input_outside = false;
  bool output_outside = false;
  std::size_t input_shift = 0;  ///< In bytes, from an aligned address.
  std::size_t output_shift = 0;

  /// Another mix for each rank and `variety`, with every fourth variety all in the heap.
  static Placing mixed(const Rank& rank, std::size_t variety);
};

/// One rank's side of an all-reduce: its buffers, and the check of its result.
class Trial {
 public:
  Trial(const Rank& rank, UserBuffersManager& manager, const Message& message,
        const Placing& placing = {});

  /// Fresh input, and an output that holds no result.
  void load(std::uint64_t seed);
  void enqueue(Communicator& comm, int stream_number = 0) const;

  /// The output has the reference's bits, and the guards and a separate input are as they were.
  [[nodiscard]] testing::AssertionResult verify() const;
  /// Enqueues, waits and verifies.
  [[nodiscard]] testing::AssertionResult run(Communicator& comm) const;
  [[nodiscard]] testing::AssertionResult output_is_nan() const;

  [[nodiscard]] std::byte* input() const { return input_.data(); }
  [[nodiscard]] std::byte* output() const { return output_.data(); }

 private:
  const Rank* rank_;
  Message message_;
  Guarded input_;
  Guarded output_;
};

}  // namespace ub::test
