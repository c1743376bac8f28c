#pragma once

#include <array>
#include <span>
#include <string>

#include <userbuffers/communicator.hpp>

#include "collectives/kernel/layout.hpp"

namespace ub::detail {

inline constexpr std::array reducible_types{DataType::f32, DataType::f16, DataType::bf16,
                                            DataType::f64, DataType::i32, DataType::i64};

enum class Collective { all_reduce };

/// All that ranks must agree on in a call.
struct Signature {
  using Words = std::array<Word, field::signature>;

  Collective collective{};
  DataType type{};
  std::size_t count = 0;
  CallOptions options;
  Algorithm algorithm{};
  int grid = 0;

  [[nodiscard]] Words encode() const;
  static Signature decode(std::span<const Word, field::signature> words);

  /// As in "all_reduce(count 8, f32, sum, tag 0)".
  [[nodiscard]] std::string describe() const;
};

/// As in "the count: rank 0 has 8, rank 1 has 9".
std::string describe_difference(int rank, const Signature& ours, int peer, const Signature& theirs);

}  // namespace ub::detail
