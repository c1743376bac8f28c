#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string_view>

#include "base/rank_set.hpp"
#include "manager/blueprint.hpp"
#include "manager/wiring.hpp"

namespace ub::detail {

/// What has scratch memory that peers map: a communicator, or a shared region. Its manager takes
/// that memory away for sleep and recovery, and gives it new memory at the same addresses. All but
/// `blueprint` run within the manager's set-up lock, and those after `hold_calls` with its result.
class ScratchOwner {
 public:
  /// What its members tell each other.
  struct Outline {
    std::uint64_t id = 0;     ///< Alike on all members.
    std::uint64_t shape = 0;  ///< The same, unless their calls could not pair up.
    RankSet members{};
    bool needs_every_member = false;  ///< A newcomer that lacks it has made a mistake.
    std::uint64_t next_call = 0;
    std::uint64_t open_requests = 0;
    std::uint64_t chunks_sent = 0;
    std::uint64_t chunks_received = 0;
  };

  /// How it starts again.
  struct Restart {
    std::uint64_t next_call = 0;
    bool is_recovery = false;
  };

  virtual ~ScratchOwner() = default;

  [[nodiscard]] virtual const Roster& roster() const = 0;
  /// None where a newcomer does not make it.
  [[nodiscard]] virtual std::optional<Blueprint::Communicator> blueprint() const = 0;
  /// Has its kernels give up, on all ranks. The manager has failed too.
  virtual void interrupt(std::string_view reason) = 0;
  /// Waits for a call that is running on the host. No other starts while the result is held.
  [[nodiscard]] virtual std::unique_lock<std::mutex> hold_calls() = 0;

  // These need the device to be idle.
  [[nodiscard]] virtual Outline outline() = 0;
  /// From here on it refuses calls. It may be repeated, also after `commit` and `connect`.
  virtual void vacate(Whose whose) = 0;
  virtual void commit() = 0;
  /// Collective over its members, once all have committed.
  virtual void connect(Group& group, const Restart& restart) = 0;
  virtual void admit_calls() = 0;
  /// It stays without scratch for good, since a member no longer has it.
  virtual void retire(int world_rank) = 0;
};

}  // namespace ub::detail
