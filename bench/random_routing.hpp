#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "workload.hpp"

namespace ub::bench {

/// The experts of all ranks' tokens, drawn evenly and alike on every rank. A token's experts differ
/// from each other. Token t of rank r has the row r * tokens + t.
class RandomRouting {
 public:
  explicit RandomRouting(const Workload& work);

  /// Of `rows` rows from `first` on.
  [[nodiscard]] std::span<const std::int32_t> ids(std::size_t first, std::size_t rows = 1) const {
    return std::span(ids_).subspan(first * top_k_, rows * top_k_);
  }
  /// Whether `rank` has one of the row's experts.
  [[nodiscard]] bool reaches(std::size_t row, int rank) const;

 private:
  std::size_t top_k_;
  detail::Shards experts_;
  std::vector<std::int32_t> ids_;
};

}  // namespace ub::bench
