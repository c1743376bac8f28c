#pragma once

#include <cstdint>
#include <memory>

#include "contender.hpp"

namespace ub::bench {

/// The data of one workload: what goes into a contender's buffers, and what must come out.
class Trial {
 public:
  virtual ~Trial() = default;

  /// The contender's buffers as an in-place call takes them.
  [[nodiscard]] virtual Buffers in_place(const Contender& contender) const = 0;
  /// Poisons every output.
  virtual void poison(const Contender& contender, const Buffers& buffers) = 0;
  /// Writes every input.
  virtual void fill(const Contender& contender, const Buffers& buffers) = 0;
  /// Elements, on this rank.
  virtual std::uint64_t count_wrong(const Contender& contender, const Buffers& buffers) = 0;
};

/// For every operation but the norm.
std::unique_ptr<Trial> plain_trial(const Workload& work, Platform& platform);
std::unique_ptr<Trial> norm_trial(const Workload& work, Platform& platform);

}  // namespace ub::bench
