#include "communicator/health.hpp"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>
#include <thread>
#include <utility>

#include "base/background.hpp"
#include "base/quantities.hpp"
#include "base/thread.hpp"
#include "protocol/faults.hpp"

namespace ub::detail {
namespace {

static_assert(sizeof(Mailbox) <= MemoryDriver::mailbox_bytes);

/// What a Notice holds.
struct News {
  enum class Kind : Word {
    fault,
    waiting,  ///< The sender waits for `ranks`.
    refusal,  ///< `number` counts the sender's refusals, and the fault has the latest one's reason.
    /// `number` is that of the first call that the sender will not make, and `ranks` are its port's
    /// contacts.
    end,
  };
  Kind kind{};
  Word number = 0;
  Fault fault{};
  RankSet ranks{};
};
static_assert(sizeof(News) <= sizeof(Notice::words));

Notice notice_of(std::uint64_t topic, const News& news) {
  const bool is_routine = news.kind == News::Kind::waiting || news.kind == News::Kind::refusal;
  Notice notice{topic, is_routine ? 1U : 0U};
  std::memcpy(notice.words.data(), &news, sizeof news);
  return notice;
}

bool is_set(Word& flag) { return std::atomic_ref(flag).load(std::memory_order_acquire) != 0; }

}  // namespace

Health::Health(const ManagerCore& manager, Roster roster, std::uint64_t topic,
               const CommunicatorOptions& options)
    : mailbox_(manager.driver().memory->create_mailbox()),
      driver_(manager.driver().memory),
      roster_(std::move(roster)),
      log_(manager.log()),
      topic_(topic),
      manager_(manager.failure()),
      member_gather_(manager.member_gather()),
      wants_callback_(options.on_error != nullptr),
      announce_(manager.links().announcer()),
      waits_(roster_.ranks_in_world()),
      long_wait_(options.warn_after),
      peers_(roster_.ranks_in_world()),
      on_error_(options.on_error) {
  ::pthread_sigmask(SIG_SETMASK, nullptr, &callers_signals_);
  mailbox()->traps = options.trap_on_failure ? 1 : 0;
}

void Health::attach(std::vector<MemoryPointer> controls, std::weak_ptr<Port> port) {
  if (!controls.empty()) std::atomic_ref(mailbox()->ran_asleep).store(0);
  std::unique_lock lock(controls_mutex_);
  controls_ = std::move(controls);
  lock = std::unique_lock(mutex_);
  port_ = std::move(port);
}

void Health::rejoin(const ManagerCore& manager) {
  std::unique_lock lock(mutex_);
  Mailbox& box = *mailbox();
  for (Word& word : box.gone) std::atomic_ref(word).store(0);
  for (Word& word : box.waiting) std::atomic_ref(word).store(0);
  for (Word* flag : {&box.has_request, &box.has_report}) std::atomic_ref(*flag).store(0);
  fails_at_once_ = has_raised_ = has_called_back_ = false;
  member_gather_ = manager.member_gather();
  announce_ = manager.links().announcer();
  waits_ = WaitChain(roster_.ranks_in_world());
  std::ranges::fill(peers_, Peer{});
  reason_awaited_.reset();
  failure_.reset();
  lock.unlock();
  manager.links().add_listener(shared_from_this());
}

bool Health::has_run_asleep() const { return is_set(mailbox()->ran_asleep); }

void Health::raise_error_word() {
  const std::scoped_lock lock(controls_mutex_);
  if (!is_set(mailbox()->has_request)) return;  // It has recovered since.
  const Word error = Board::see_request;
  for (const MemoryPointer& control : controls_) {
    driver_->write(&reinterpret_cast<Control*>(control->data())->error,
                   std::as_bytes(std::span(&error, 1)));
  }
}

std::optional<Error> Health::failure() {
  Mailbox& box = *mailbox();
  // Read first: a kernel of this communicator sets it after its report.
  const bool manager_has_failed = manager_->is_set();
  if (!is_set(box.has_report) && !fails_at_once_) {
    if (!manager_has_failed) return std::nullopt;
    const Error cause = manager_->cause();
    Fault fault =
        abort_by(roster_.own_world_rank(),
                 fmt::format("another collective of its manager has failed: {}", cause.what()));
    fault.first_code = static_cast<Word>(cause.code());
    fault.culprit = std::clamp(cause.rank().value_or(roster_.own_world_rank()), 0,
                               roster_.ranks_in_world() - 1);
    request_everywhere(fault);
  }
  const std::scoped_lock lock(mutex_);
  // Another thread may have recovered meanwhile.
  if (!failure_ && (is_set(box.has_report) || is_set(box.has_request))) {
    const Fault fault = found_fault();
    // Also one that came from afar, or this rank's leaving could outrun it and take the blame.
    announce(fault);
    manager_->note(failure_.emplace(error_of(fault)));
    log_.info(fmt::format("a communicator has failed: {}", failure_->what()));
  }
  return failure_;
}

Error Health::error_of(const Fault& fault) const {
  const bool is_passed_on = has_code(fault, ErrorCode::aborted) && fault.first_code != 0;
  const auto code = static_cast<ErrorCode>(is_passed_on ? fault.first_code : fault.code);
  std::string text = describe(fault, roster_);
  auto culprit = static_cast<int>(fault.culprit);
  if (const auto refuser = refuser_in(fault)) {
    culprit = refuser->rank;
    if (peers_[culprit].refusals != 0) text += ", the latest since " + peers_[culprit].refused_for;
  } else if (has_code(fault, ErrorCode::peer_lost) && peers_[culprit].end) {
    text += "; it has destroyed this communicator";
  }
  return {code, text, culprit, roster_.group_rank_of(culprit)};
}

bool Health::awaits_reason() {
  using namespace std::chrono_literals;
  if (!is_set(mailbox()->has_report)) return false;
  const std::scoped_lock lock(mutex_);
  const auto refuser = failure_ ? std::nullopt : refuser_in(found_fault());
  if (!refuser || peers_[refuser->rank].refusals >= refuser->refusals) return false;
  // It may never come. A refusal that was captured counts again in each replay.
  if (!reason_awaited_) reason_awaited_.emplace();
  return reason_awaited_->elapsed() < 200ms;
}

Fault Health::found_fault() const {
  Mailbox& box = *mailbox();
  // Whoever sent a time-out has traced it while the waits were fresh.
  const bool is_traced = is_set(box.has_request) && has_code(box.request, ErrorCode::timeout);
  const bool is_reported =
      is_set(box.has_report) && !(is_traced && has_code(box.report, ErrorCode::timeout));
  Fault fault = is_reported ? box.report : box.request;
  if (!makes_sense(fault, roster_.ranks_in_world())) {
    return abort_by(roster_.own_world_rank(), "a peer reported a fault that makes no sense");
  }
  const int reporter = roster_.world_rank_at(static_cast<int>(fault.reporter));
  int culprit = roster_.world_rank_at(static_cast<int>(fault.culprit));
  if (is_reported && has_code(fault, ErrorCode::timeout)) {
    culprit = waits_.trace(reporter, culprit, WaitChain::Clock::now());
  }
  fault.reporter = reporter;
  fault.culprit = culprit;
  return fault;
}

void Health::set_timeout(std::chrono::milliseconds timeout) const {
  std::atomic_ref(mailbox()->timeout_nanoseconds).store(std::chrono::nanoseconds(timeout).count());
}

void Health::check() {
  while (awaits_reason()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  if (const auto error = failure()) throw Error(*error);
}

void Health::check_report() {
  if (is_set(mailbox()->has_report) || manager_->a_kernel_gave_up()) check();
}

void Health::abort(std::string_view reason) {
  request_everywhere(abort_by(roster_.own_world_rank(), reason));
  failure();
  try {
    // Or a later replay here could pair up with the call that this rank skipped.
    raise_error_word();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a GPU that has failed replays nothing.
  }
}

void Health::announce_refusal(std::string_view reason) {
  const std::scoped_lock lock(mutex_);
  Peer& own = peers_[roster_.own_world_rank()];
  own.refused_for = reason;
  announce_(notice_of(
      topic_, {News::Kind::refusal, ++own.refusals, abort_by(roster_.own_world_rank(), reason)}));
}

void Health::announce_end(Word next_call) {
  const std::scoped_lock lock(mutex_);
  const auto port = port_.lock();
  const RankSet contacts = port ? port->contacts() : RankSet{};
  announce_(notice_of(topic_, {.kind = News::Kind::end, .number = next_call, .ranks = contacts}));
}

void Health::request_everywhere(const Fault& fault) {
  request(fault);
  const std::scoped_lock lock(mutex_);
  announce(fault);
}

void Health::request(const Fault& fault) {
  Mailbox& box = *mailbox();
  if (const std::scoped_lock lock(mutex_); !is_set(box.has_request)) {
    box.request = fault;
    box.request.reporter = roster_.local_index_of(static_cast<int>(fault.reporter));
    box.request.culprit = roster_.local_index_of(static_cast<int>(fault.culprit));
    std::atomic_ref(box.has_request).store(1, std::memory_order_release);
  }
  if (has_code(fault, ErrorCode::aborted) || has_code(fault, overlap)) fails_at_once_ = true;
}

void Health::announce(const Fault& fault) const {
  announce_(notice_of(topic_, {.kind = News::Kind::fault, .fault = fault}));
}

void Health::watch_waits(std::chrono::nanoseconds passed) {
  RankSet local_indices;
  std::optional<std::uint32_t> call;
  for (int i = 0; i < RankSet::word_count; ++i) {
    const Word waiting = std::atomic_ref(mailbox()->waiting[i]).exchange(0);
    local_indices.words[i] = static_cast<std::uint32_t>(waiting);
    if (waiting != 0) call = waiting >> 32;
  }
  RankSet awaited = member_gather_->awaited();
  if (call) awaited |= roster_.world_ranks_at(local_indices);

  const std::scoped_lock lock(mutex_);
  // A rank's last messages may come after the news of its end. So it is lost only to a later call.
  for (int rank = 0; rank < roster_.ranks_in_world() && call; ++rank) {
    const auto& end = peers_[rank].end;
    if (end && static_cast<std::int32_t>(*call - *end) >= 0 && has_closed(rank))
      on_ranks_gone(RankSet::of(rank));
  }
  const std::chrono::nanoseconds timeout(std::atomic_ref(mailbox()->timeout_nanoseconds).load());
  if (const auto ranks =
          waits_.observe(roster_.own_world_rank(), awaited, timeout, WaitChain::Clock::now())) {
    announce_(notice_of(topic_, {.kind = News::Kind::waiting, .ranks = *ranks}));
  }
  if (const auto waited = long_wait_.observe(call, passed)) {
    const int culprit =
        waits_.trace(roster_.own_world_rank(), roster_.world_rank_at(local_indices.lowest()),
                     WaitChain::Clock::now());
    log_.warn(fmt::format("it has spent {} waiting for {}, and waits on", format_duration(*waited),
                          roster_.name_of(culprit)));
  }
}

// Its last credit for a send belongs to no call, and may still be on its way from another node.
bool Health::has_closed(int world_rank) const {
  const std::optional<int> rank = roster_.group_rank_of(world_rank);
  const auto port = port_.lock();
  return !rank || !peers_[world_rank].tells_of_closing || !port || port->has_closed(*rank);
}

void Health::forget_on_error() {
  const std::scoped_lock lock(callback_mutex_);
  on_error_ = nullptr;
}

void Health::note_report() {
  if (is_set(mailbox()->has_report)) failure();
}

void Health::on_ranks_gone(const RankSet& ranks) {
  const RankSet gone = roster_.local_indices_of(ranks);
  for (int i = 0; i < RankSet::word_count; ++i)
    std::atomic_ref(mailbox()->gone[i]).fetch_or(gone.words[i], std::memory_order_release);
}

void Health::on_notice(int rank, const Notice& notice) {
  if (notice.subject != Notice::Subject::communicator) return;
  News news;
  std::memcpy(static_cast<void*>(&news), notice.words.data(), sizeof news);
  if (news.kind == News::Kind::waiting) {  // In whichever communicator.
    const std::scoped_lock lock(mutex_);
    return waits_.note(rank, news.ranks, WaitChain::Clock::now());
  }
  if (notice.topic != topic_) return;
  if (news.kind == News::Kind::refusal || news.kind == News::Kind::end) {
    const std::scoped_lock lock(mutex_);
    Peer& peer = peers_[rank];
    if (news.kind == News::Kind::end) {
      peer.end = news.number;
      peer.tells_of_closing = news.ranks.has(roster_.nodes().rank());
    } else {
      peer.refusals = news.number;
      peer.refused_for = std::bit_cast<Reason>(news.fault.reason).str();
    }
    return;
  }
  if (!makes_sense(news.fault, roster_.ranks_in_world())) return;
  request(news.fault);
  if (awaits_reason() || failure() || std::exchange(has_raised_, true)) return;
  // A kernel that waits finds the request without this, and the driver may wait for that kernel.
  clean_up_in_background([self = shared_from_this()] { self->raise_error_word(); });
}

void Health::on_tick(std::chrono::nanoseconds passed) {
  std::atomic_ref(mailbox()->running_nanoseconds) += passed.count();
  if (awaits_reason()) return;
  const auto error = failure();
  if (!error) return watch_waits(passed);
  if (!wants_callback_ || has_called_back_) return;
  try {
    // A slow callback must not hold up this thread, which keeps the clock of every wait.
    start_thread([self = shared_from_this(), error] { self->call_back(*error); }).detach();
    has_called_back_ = true;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next tick tries again.
  }
}

void Health::call_back(const Error& error) {
  // The callback is the program's, and may raise a signal or start a process.
  ::pthread_sigmask(SIG_SETMASK, &callers_signals_, nullptr);
  const std::scoped_lock lock(callback_mutex_);
  try {
    if (const Callback callback = on_error_) callback(error);
  } catch (...) {  // NOLINT(bugprone-empty-catch): it has nowhere to go, and check() still throws.
  }
}

}  // namespace ub::detail
