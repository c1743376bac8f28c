#include "workload.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "collectives/kernel/formats.hpp"

namespace ub::bench {
namespace {

/// In elements. A prime, so that a piece in the wrong place shows.
constexpr std::size_t period = 65521;

int value_of(int rank, std::size_t index) {
  const std::uint64_t mixed = (index * 16 + rank + 1) * 0x9e3779b97f4a7c15;
  return static_cast<int>((mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9 >> 40) % 15 - 7;
}

}  // namespace

Pattern::Pattern(DataType type, ReduceOp op, int rank, int world_size)
    : type_(type), op_(op), input_(size_in_bytes(type, period)), output_(input_.size()) {
  detail::with_format(type, [&]<class Format>(Format /*format*/) {
    using Number = typename Format::Number;
    for (std::size_t i = 0; i < period; ++i) {
      int total = value_of(0, i);
      for (int peer = 1; peer < world_size; ++peer) {
        const int next = value_of(peer, i);
        if (op == ReduceOp::min) total = std::min(total, next);
        if (op == ReduceOp::max) total = std::max(total, next);
        if (op == ReduceOp::sum || op == ReduceOp::avg) total += next;
      }
      const auto mine = Format::encode(static_cast<Number>(value_of(rank, i)));
      const auto result = Format::encode(static_cast<Number>(total) /
                                         static_cast<Number>(op == ReduceOp::avg ? world_size : 1));
      std::memcpy(&input_[i * sizeof mine], &mine, sizeof mine);
      std::memcpy(&output_[i * sizeof result], &result, sizeof result);
    }
  });
}

void Pattern::fill(std::span<std::byte> input) const {
  for (std::size_t at = 0; at < input.size(); at += input_.size()) {
    std::memcpy(&input[at], input_.data(), std::min(input_.size(), input.size() - at));
  }
}

std::size_t Pattern::count_wrong(std::span<const std::byte> output, bool may_round_early) const {
  return detail::with_format(type_, [&]<class Format>(Format /*format*/) {
    const bool is_inexact = may_round_early && op_ == ReduceOp::avg && Format::is_floating;
    std::size_t wrong = 0;
    for (std::size_t at = 0; at < output.size(); at += output_.size()) {
      const std::size_t bytes = std::min(output_.size(), output.size() - at);
      if (std::memcmp(&output[at], output_.data(), bytes) == 0) continue;
      for (std::size_t i = 0; i < bytes; i += sizeof(typename Format::Bits)) {
        typename Format::Bits seen{};
        typename Format::Bits right{};
        std::memcpy(&seen, &output[at + i], sizeof seen);
        std::memcpy(&right, &output_[i], sizeof right);
        const bool is_close = std::abs(static_cast<double>(Format::decode(seen)) -
                                       static_cast<double>(Format::decode(right))) <
                              (sizeof seen == 2 ? 0.125 : 1e-5);
        if (seen != right && !(is_inexact && is_close)) ++wrong;
      }
    }
    return wrong;
  });
}

}  // namespace ub::bench
