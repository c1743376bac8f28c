#pragma once

#include <array>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "collectives/traits.hpp"
#include "protocol/call.hpp"

namespace ub::detail {

/// All that ranks must agree on in a call.
struct Signature {
  using Words = std::array<Word, field::signature>;
  /// Names and values, for an error's text.
  using Fields = std::vector<std::pair<std::string_view, std::string>>;
  /// Where `form` is in the word `field::kind`.
  static constexpr int form_shift = 48;

  Operation operation{};
  DataType type{};
  Word count = 0;  ///< This, `extra` and `form` mean what the collective wants.
  CallOptions options{};
  Word extra = 0;
  std::uint16_t form = 0;
  Algorithm algorithm{};
  int grid = 0;
  std::uint32_t refusals = 0;  ///< Of its rank, before this call.

  [[nodiscard]] Words encode() const;
  static Signature decode(std::span<const Word, field::signature> words);

  /// As in "all_reduce(count 8, f32, sum, tag 0)".
  [[nodiscard]] std::string describe() const;
  /// What is wrong with an argument of this call, by the `details` that its kernel has given.
  [[nodiscard]] std::string explain(std::span<const Word, field::signature> details) const;
};

/// As in "the count: rank 0 has 8, rank 1 has 9".
std::string describe_difference(std::string_view rank, const Signature& ours, std::string_view peer,
                                const Signature& theirs);

}  // namespace ub::detail
