#include "workload.hpp"

#include "collectives/rms_norm/parameters.hpp"

namespace ub::bench {
namespace {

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
  return takes_op(operation) || is_norm() || is_moe(operation) ? op_names[static_cast<int>(op)]
                                                               : "none";
}

}  // namespace ub::bench
