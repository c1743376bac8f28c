#include "manager/joint_exit.hpp"

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>
#include <utility>

#include "base/fork.hpp"

namespace ub::detail {
namespace {

struct Scopes {
  std::mutex mutex;
  std::condition_variable has_left;
  std::uint64_t next_ticket = 0;
  std::map<std::uint64_t, std::pair<std::uint64_t, RankSet>> group_by_ticket;
};

}  // namespace

JointExit::JointExit(std::uint64_t group_id, const RankSet& members,
                     std::chrono::milliseconds timeout)
    : timeout_(timeout) {
  auto& scopes = per_process<Scopes>();
  const std::scoped_lock lock(scopes.mutex);
  ticket_ = scopes.next_ticket++;
  scopes.group_by_ticket.try_emplace(ticket_, group_id, members);
}

JointExit::~JointExit() {
  auto& scopes = per_process<Scopes>();
  std::unique_lock lock(scopes.mutex);
  const auto own = scopes.group_by_ticket.extract(ticket_);
  scopes.has_left.notify_all();
  // A later ticket may be a rank's next attempt, which waits for this rank.
  const std::uint64_t first_later = scopes.next_ticket;
  scopes.has_left.wait_for(lock, timeout_, [&] {
    return std::ranges::none_of(scopes.group_by_ticket, [&](const auto& other) {
      return other.first < first_later && other.second == own.mapped();
    });
  });
}

}  // namespace ub::detail
