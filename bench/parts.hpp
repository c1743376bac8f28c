#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "base/limits.hpp"
#include "workload.hpp"

namespace ub::bench {

/// How a buffer is divided among the ranks, in elements. The parts follow each other with no gaps.
class Parts {
 public:
  /// The larger buffer of a gather or a scatter, by each part's owner.
  static Parts owned(const Workload& work);
  /// The input of `sender` in a pairwise operation, by receiver.
  static Parts sent(const Workload& work, int sender);
  /// This rank's output in a pairwise operation, by sender.
  static Parts received(const Workload& work);

  [[nodiscard]] std::span<const std::size_t> counts() const {
    return std::span(counts_).first(ranks_);
  }
  [[nodiscard]] std::span<const std::size_t> offsets() const {
    return std::span(offsets_).first(ranks_);
  }
  [[nodiscard]] Workload::Part in_bytes(int rank) const {
    return {offsets_[rank] * element_bytes_, counts_[rank] * element_bytes_};
  }

 private:
  Parts(const Workload& work, const auto& bytes_of);

  int ranks_;
  std::size_t element_bytes_;
  std::array<std::size_t, detail::max_world_ranks> counts_{};
  std::array<std::size_t, detail::max_world_ranks> offsets_{};
};

}  // namespace ub::bench
