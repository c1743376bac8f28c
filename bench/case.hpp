#pragma once

#include <cstdint>
#include <memory>

#include "implementation.hpp"

namespace ub::bench {

/// The data of one workload: what goes into an implementation's buffers, and what must come out.
class Case {
 public:
  virtual ~Case() = default;

  /// The implementation's buffers as an in-place call takes them.
  [[nodiscard]] virtual Buffers in_place(const Implementation& implementation) const = 0;
  /// Poisons every output.
  virtual void poison(const Implementation& implementation, const Buffers& buffers) = 0;
  /// Writes every input.
  virtual void fill(const Implementation& implementation, const Buffers& buffers) = 0;
  /// Elements, on this rank.
  virtual std::uint64_t count_wrong(const Implementation& implementation,
                                    const Buffers& buffers) = 0;
};

/// For every operation but the norm and `moe`.
std::unique_ptr<Case> plain_case(const Workload& work, Platform& platform);
std::unique_ptr<Case> norm_case(const Workload& work, Platform& platform);
std::unique_ptr<Case> moe_case(const Workload& work, Platform& platform);

}  // namespace ub::bench
