#include "communicator/wait_chain.hpp"

#include <bit>

namespace ub::detail {
namespace {

using namespace std::chrono_literals;

/// A kernel that has shown no wait for this long has ended it.
constexpr auto silence = 60ms;
constexpr auto refresh = 100ms;
/// A rank that stalls in a wait stops refreshing it.
constexpr auto expiry = 300ms;

}  // namespace

std::optional<std::uint32_t> WaitChain::observe(int own_rank, std::uint32_t awaited,
                                                Clock::time_point now) {
  const Wait& told = waits_[own_rank];
  if (awaited != 0) last_seen_waiting_ = now;
  const bool is_news = awaited == 0 ? told.awaited != 0 && now - last_seen_waiting_ >= silence
                                    : awaited != told.awaited || now - told.noted >= refresh;
  if (!is_news) return std::nullopt;
  note(own_rank, awaited, now);
  return awaited;
}

void WaitChain::note(int rank, std::uint32_t awaited, Clock::time_point now) {
  waits_[rank] = {awaited & ((1U << max_world_ranks) - 1), now};
}

int WaitChain::trace(int reporter, int suspect, Clock::time_point now) const {
  std::uint32_t seen = 1U << reporter;
  for (std::uint32_t level = 1U << suspect; level != 0;) {
    seen |= level;
    // The suspect may wait only for the reporter, which waits for others too.
    std::uint32_t next = now - waits_[reporter].noted > expiry ? 0 : waits_[reporter].awaited;
    for (; level != 0; level &= level - 1) {
      const int rank = std::countr_zero(level);
      if (waits_[rank].awaited == 0 || now - waits_[rank].noted > expiry) return rank;
      next |= waits_[rank].awaited;
    }
    level = next & ~seen;
  }
  return suspect;
}

}  // namespace ub::detail
