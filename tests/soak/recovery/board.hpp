#pragma once

// The memory that the launcher shares with its ranks. The job runs in rounds: the ranks form their
// group, make calls until a strike fails them, and then wait for the launcher's next order.

#include <array>
#include <atomic>

#include "base/limits.hpp"
#include "soak/footprint.hpp"
#include "soak/job.hpp"
#include "soak/recovery/strike.hpp"

namespace ub::soak {

/// For whatever is only slow, such as a newcomer that starts CUDA. A longer wait is a hang.
inline constexpr std::chrono::seconds patience{60};

struct Order {
  int round = 0;  ///< In round 1 the ranks make their managers, and in later rounds they recover.
  std::uint64_t seed = 0;
  Strike strike;
  std::array<int, detail::max_world_ranks> seats{};  ///< By rank.
};

/// What a process says of one round.
struct Report {
  std::atomic<std::uint64_t> gathers;
  std::array<std::array<std::byte, 1024>, 2> gathered;  ///< By parity.
  std::atomic<bool> has_summed;                         ///< With the two below.
  Clock::time_point summed_at;
  Footprint footprint;
  std::atomic<bool> is_doomed;  ///< It is the victim, and the strike comes at `struck_at`.
  Clock::time_point struck_at;
  std::uint64_t calls;
  int sleeps;
  std::atomic<bool> is_done;  ///< With the three below.
  bool has_failed;
  ErrorCode code;
  detail::FixedText<1024> message;
};

/// Each process has its own, so one that was replaced cannot speak for its successor.
struct Seat {
  // Written by the process. The launcher clears the report between rounds.
  Report report;
  std::atomic<Phase> phase;
  std::atomic<bool> has_joined;

  // Written by the launcher.
  Order order;
  std::atomic<int> ordered_round;  ///< Set after `order`.
  std::atomic<bool> is_stopped;
  std::atomic<bool> has_ended;
  std::atomic<bool> is_dismissed;
};

struct StoredBlueprint {
  std::size_t size;
  std::array<std::byte, 4096> bytes;
};

struct Board {
  /// The seats beyond the ranks' are for replaced processes that have not ended yet.
  static constexpr int spare_seats = 4;

  std::atomic<int> round;
  std::array<std::atomic<Clock::duration>, phase_names.size()> latest_durations;
  std::array<StoredBlueprint, detail::max_world_ranks> blueprints;
  std::array<Seat, detail::max_world_ranks + spare_seats> seats;
};

/// A bootstrap that fails once the order's round is over. However long a gather may take, it waits
/// no longer than `timeout_for_stopped` for a rank that the launcher has seen stop.
Bootstrap bootstrap_for(Board& board, const Order& order, int rank, int ranks,
                        std::chrono::milliseconds timeout_for_stopped);

}  // namespace ub::soak
