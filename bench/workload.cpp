#include "workload.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/names.hpp"
#include "collectives/rms_norm/parameters.hpp"
#include "protocol/numeric/reduction.hpp"

namespace ub::bench {
namespace {

/// In elements. A prime, so that a piece in the wrong place shows.
constexpr std::size_t period = 65521;

constexpr std::size_t part_unit_bytes = 16;

/// 1 + 2 + ... + `last`.
std::size_t sum_up_to(std::size_t last) { return last * (last + 1) / 2; }

}  // namespace

std::string operation_name(Operation operation) {
  return is_moe(operation) ? "moe" : traits_of(operation).name;
}

std::vector<std::string> operation_names() {
  std::vector<std::string> names;
  while (names.size() < detail::all_traits().size()) {
    names.push_back(operation_name(static_cast<Operation>(names.size())));
  }
  return names;
}

std::size_t NormOptions::group_size() const {
  if (quantization == Quantization::fp8_per_token) return hidden;
  if (quantization == Quantization::fp8_per_group) return detail::fp8_group;
  return quantization == Quantization::nvfp4 ? detail::nvfp4_group : 0;
}

Workload Workload::with_size(std::size_t size) const {
  Workload sized = *this;
  if (has_equal_parts()) size /= world_size;
  if (has_equal_parts() || has_uneven_parts()) size -= size % part_unit_bytes;
  sized.count = size / size_in_bytes(type);
  if (takes_rows(operation)) sized.count -= sized.count % norm.hidden;
  return sized;
}

Workload::Part Workload::part(int owner) const {
  if (!has_parts()) return {0, bytes()};
  if (has_equal_parts()) return {owner * size_in_bytes(type, count), size_in_bytes(type, count)};
  if (has_uneven_parts()) {
    const std::size_t units = bytes() / part_unit_bytes;
    const auto start_of = [&](int index) {
      return units * sum_up_to(index) / sum_up_to(world_size) * part_unit_bytes;
    };
    return {start_of(owner), start_of(owner + 1) - start_of(owner)};
  }
  const detail::Range own = detail::Shards::among(world_size, rows()).of(owner);
  const std::size_t row_bytes = size_in_bytes(type, norm.hidden);
  return {own.begin * row_bytes, own.size() * row_bytes};
}

std::size_t Workload::copy_bytes() const {
  if (is_pairwise(operation)) return bytes();
  return size_in_bytes(type, (bytes() + part(rank).bytes) / size_in_bytes(type, 2));
}

double Workload::bus_factor() const {
  if (is_ring(operation) || (has_root(operation) && !has_parts())) return 1;
  if (is_moe(operation)) return 2.0 * (world_size - 1);
  if (is_pairwise(operation) && has_uneven_parts()) {  // A rank keeps the smallest part.
    return 1 - 1 / static_cast<double>(sum_up_to(world_size));
  }
  return (has_parts() ? 1.0 : 2.0) * (world_size - 1) / world_size;
}

std::string Workload::type_name() const {
  return is_barrier(operation) ? "none" : type_names()[static_cast<int>(type)];
}

std::string Workload::op_name() const {
  return takes_op(operation) || is_norm() || is_moe(operation) ? detail::name_of(op) : "none";
}

int small_integer(int rank, std::size_t index) {
  const std::uint64_t mixed = (index * 16 + rank + 1) * 0x9e3779b97f4a7c15;
  return static_cast<int>((mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9 >> 40) % 15 - 7;
}

Pattern::Pattern(DataType type, ReduceOp op, int rank, int world_size)
    : type_(type), op_(op), input_(size_in_bytes(type, period)), output_(input_.size()) {
  detail::with_format(type, [&]<class Format>(Format /*format*/) {
    using Number = typename Format::Number;
    for (std::size_t i = 0; i < period; ++i) {
      int total = small_integer(0, i);
      for (int peer = 1; peer < world_size; ++peer) {
        const int next = small_integer(peer, i);
        if (op == ReduceOp::min) total = std::min(total, next);
        if (op == ReduceOp::max) total = std::max(total, next);
        if (op == ReduceOp::sum || op == ReduceOp::avg) total += next;
      }
      const auto mine = Format::encode(static_cast<Number>(small_integer(rank, i)));
      const auto result = Format::encode(static_cast<Number>(total) /
                                         static_cast<Number>(op == ReduceOp::avg ? world_size : 1));
      std::memcpy(&input_[i * sizeof mine], &mine, sizeof mine);
      std::memcpy(&output_[i * sizeof result], &result, sizeof result);
    }
  });
}

Pattern Pattern::copy_of(DataType type, int rank) {
  Pattern pattern(type, ReduceOp::sum, rank, 1);
  pattern.output_ = pattern.input_;
  return pattern;
}

void Pattern::fill(std::span<std::byte> input) const {
  for (std::size_t at = 0; at < input.size(); at += input_.size()) {
    std::memcpy(&input[at], input_.data(), std::min(input_.size(), input.size() - at));
  }
}

std::size_t Pattern::count_wrong(std::span<const std::byte> output, bool may_round_early,
                                 std::size_t offset) const {
  return detail::with_format(type_, [&]<class Format>(Format /*format*/) {
    const bool is_inexact = may_round_early && op_ == ReduceOp::avg && Format::is_floating;
    std::size_t wrong = 0;
    for (std::size_t at = 0, bytes = 0; at < output.size(); at += bytes) {
      const std::size_t phase = (offset + at) % output_.size();
      bytes = std::min(output_.size() - phase, output.size() - at);
      if (std::memcmp(&output[at], &output_[phase], bytes) == 0) continue;
      for (std::size_t i = 0; i < bytes; i += sizeof(typename Format::Bits)) {
        typename Format::Bits seen{};
        typename Format::Bits right{};
        std::memcpy(&seen, &output[at + i], sizeof seen);
        std::memcpy(&right, &output_[phase + i], sizeof right);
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
