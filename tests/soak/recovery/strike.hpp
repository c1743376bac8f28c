#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace ub::soak {

/// What a rank is doing. A survivor is in `recover` where a newcomer is `joining`.
enum class Phase : std::uint8_t { calls, suspend, resume, recover, warming_up, joining, between };
inline constexpr std::array<std::string_view, 7> phase_names{
    "calls", "suspend", "resume", "recover", "warm-up", "joining", "between"};

/// The fault that ends a round.
struct Strike {
  enum class Kind : std::uint8_t { kill, stop, mismatch, abort, none };
  static constexpr std::array<std::string_view, 5> kind_names{"kill", "stop", "mismatch", "abort",
                                                              "none"};

  Kind kind = Kind::none;
  int victim = 0;
  Phase aim = Phase::calls;
  int step = 0;         ///< Of the mix, where the strike aims at calls or at a sleep.
  double fraction = 0;  ///< Of the time that the phase took last, after which a signal comes.

  [[nodiscard]] bool loses_a_rank() const { return kind == Kind::kill || kind == Kind::stop; }
  [[nodiscard]] bool aims_at_recovery() const { return aim >= Phase::recover; }
};

}  // namespace ub::soak
