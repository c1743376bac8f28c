#pragma once

// How the host makes, checks and words a Fault.

#include <optional>
#include <string>
#include <string_view>

#include "base/fixed_text.hpp"
#include "bootstrap/roster.hpp"
#include "protocol/workspace.hpp"

namespace ub::detail {

using Reason = FixedText<sizeof(Fault::reason)>;

inline bool has_code(const Fault& fault, ErrorCode code) {
  return fault.code == static_cast<Word>(code);
}

/// A fault comes from another process, so it may hold anything.
bool makes_sense(const Fault& fault, int ranks);

Fault abort_by(int rank, std::string_view reason);

/// Of two ranks that disagree on how many calls they have refused, the one that has refused more.
struct Refuser {
  int rank;
  int other;
  std::uint32_t refusals;
};
std::optional<Refuser> refuser_in(const Fault& fault);

/// Of a fault that names world ranks.
std::string describe(const Fault& fault, const Roster& roster);

}  // namespace ub::detail
