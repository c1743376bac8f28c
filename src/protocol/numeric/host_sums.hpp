#pragma once

#include "protocol/call.hpp"

namespace ub::detail {

/// A floating-point sum or average on the host, with the buffers of all ranks, or of all nodes.
struct HostSum {
  const std::byte* const* inputs;
  std::byte* const* outputs;
  int ranks;
  int first_target;  ///< The outputs are those of `targets` ranks from this one on, in a circle.
  int targets;
  int divisor;  ///< 1 for a sum.
};

/// Does the start of `range` in the CPU's vector registers, with the bits that Reduction gives.
/// Returns where it stopped, which is at once on a CPU that has neither Arm's Neon nor AVX2 and
/// F16C. For F32, F16 and BF16.
template <class Format>
std::size_t sum_in_vectors(const HostSum& sum, Range range);

}  // namespace ub::detail
