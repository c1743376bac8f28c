#include "manager/roll_call.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/fixed_text.hpp"
#include "base/quantities.hpp"
#include "base/stopwatch.hpp"

namespace ub::detail {
namespace {

/// The first tick of a wait may have begun before it.
constexpr std::chrono::nanoseconds tick{longest_tick_nanoseconds};

constexpr int leader = 0;

/// For so long a rank tells only the leader of its step. It then tells all, so that each can name
/// the rank that is missing.
std::chrono::nanoseconds quiet_time(int ranks, std::chrono::nanoseconds timeout) {
  using namespace std::chrono_literals;
  return std::min<std::chrono::nanoseconds>((ranks - 1) / 16 * 500ms, timeout / 4);
}

/// What a Notice holds.
struct Answer {
  std::uint64_t steps = 0;
  // Of its withdrawal. The code is 0 where there is none.
  std::int32_t code = 0;
  std::int32_t culprit = 0;
  FixedText<552> text;
  std::uint64_t steps_of_all = 0;  ///< From the leader: every rank has reached so many.
  std::uint64_t is_to_all = 0;
};
static_assert(sizeof(Answer) <= sizeof(Notice::words));

}  // namespace

RollCall::RollCall(const Group& group, const PeerLinks& links,
                   std::shared_ptr<ManagerFailure> failure)
    : rank_(group.rank()),
      size_(group.size()),
      links_(links),
      announce_(links.announcer()),
      send_(links.sender()),
      failure_(std::move(failure)),
      members_(size_) {}

void RollCall::await_all(std::chrono::milliseconds timeout,
                         const std::function<void()>& while_waiting) {
  withdraw_if_failed();
  std::unique_lock lock(mutex_);
  Member& me = members_[rank_];
  if (const auto& why = me.withdrawal) {
    throw Error(
        why->code(),
        fmt::format("{}; since then, set-up calls need a new manager or a recovery", why->what()),
        why->rank());
  }
  ++me.steps;
  const std::chrono::nanoseconds start = running_;
  const std::chrono::nanoseconds quiet = quiet_time(size_, timeout);
  const bool has_leader = quiet.count() != 0;
  bool has_told_all = !has_leader;
  if (has_told_all) announce_(answer());
  if (has_leader && rank_ != leader) send_(leader, answer(false));
  // From here on a peer may have gone on to gather. So a failure of this rank's manager does not
  // end the wait: the missing rank's own does.
  try {
    for (const auto deadline = start + timeout + tick;;) {
      const auto late = first_missing();
      if (!late) break;
      // Once any rank has waited long, it needs to know who has come.
      const bool is_long = running_ >= start + quiet || steps_told_to_all_ >= me.steps;
      if (is_long && !std::exchange(has_told_all, true)) announce_(answer());
      if (running_ > deadline) {
        throw Error(
            ErrorCode::timeout,
            fmt::format("rank {} did not arrive within {}", *late, format_duration(timeout)), late);
      }
      const std::chrono::nanoseconds pause = std::clamp<std::chrono::nanoseconds>(
          (running_ - start) / 16, std::chrono::milliseconds(1), Stopwatch::interval);
      if (changed_.wait_for(lock, pause) != std::cv_status::timeout) continue;
      lock.unlock();
      links_.hurry();
      if (while_waiting) while_waiting();
      lock.lock();
    }
  } catch (...) {
    if (!lock) lock.lock();
    --me.steps;  // The withdrawal that follows tells the peers.
    throw;
  }
  steps_of_all_ = me.steps;
  if (has_leader && rank_ == leader) announce_(answer());
}

std::optional<int> RollCall::first_missing() const {
  std::optional<int> first;
  for (int rank = 0; rank < size_; ++rank) {
    const Member& member = members_[rank];
    const bool is_missing = std::max(member.steps, steps_of_all_) < members_[rank_].steps;
    // No rank can have finished this step and left, since this one has not gathered yet.
    const bool is_gone = gone_.has(rank);
    if (member.withdrawal && (is_missing || is_gone)) throw Error(*member.withdrawal);
    if (is_missing && !first) first = rank;
  }
  if (gone_.is_empty()) return first;
  if (const auto& own = members_[rank_].withdrawal)
    throw Error(*own);  // It may have aborted first.
  const int lost = gone_.lowest();
  throw Error(ErrorCode::peer_lost, fmt::format("rank {} has died or left", lost), lost);
}

void RollCall::withdraw(const Error& why) {
  const std::scoped_lock lock(mutex_);
  if (!members_[rank_].withdrawal) members_[rank_].withdrawal = why;
  announce_(answer());
}

void RollCall::withdraw_if_failed() {
  if (!failure_->is_noted()) return;
  const Error cause = failure_->cause();
  const std::scoped_lock lock(mutex_);
  if (members_[rank_].withdrawal) return;
  members_[rank_].withdrawal = cause;
  announce_(answer());
}

std::optional<Error> RollCall::withdrawal() {
  withdraw_if_failed();
  const std::scoped_lock lock(mutex_);
  return members_[rank_].withdrawal;
}

Notice RollCall::answer(bool is_to_all) const {
  const auto& [steps, why] = members_[rank_];
  Answer answer{steps, 0, 0, {}};
  if (why) {
    answer = {steps, static_cast<std::int32_t>(why->code()), why->rank().value_or(rank_),
              decltype(Answer::text)(why->what())};
  }
  answer.steps_of_all = steps_of_all_;
  answer.is_to_all = is_to_all ? 1 : 0;
  Notice notice{.subject = Notice::Subject::set_up};
  std::memcpy(notice.words.data(), &answer, sizeof answer);
  return notice;
}

void RollCall::on_ranks_gone(const RankSet& ranks) {
  const std::scoped_lock lock(mutex_);
  gone_ = ranks;
}

void RollCall::on_notice(int rank, const Notice& notice) {
  if (notice.subject != Notice::Subject::set_up) return;
  Answer answer;
  std::memcpy(static_cast<void*>(&answer), notice.words.data(), sizeof answer);
  const std::scoped_lock lock(mutex_);
  members_[rank].steps = answer.steps;
  if (answer.is_to_all != 0) steps_told_to_all_ = std::max(steps_told_to_all_, answer.steps);
  steps_of_all_ = std::max(steps_of_all_, answer.steps_of_all);
  if (answer.code != 0) {
    members_[rank].withdrawal.emplace(code_from_peer(answer.code), answer.text.str(),
                                      std::clamp(answer.culprit, 0, size_ - 1));
  }
  changed_.notify_all();
}

void RollCall::on_tick(std::chrono::nanoseconds passed) {
  withdraw_if_failed();
  const std::scoped_lock lock(mutex_);
  running_ += passed;
}

}  // namespace ub::detail
