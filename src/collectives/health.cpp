#include "collectives/health.hpp"

#include <bit>
#include <chrono>
#include <cstring>
#include <utility>

#include "base/fixed_text.hpp"
#include "base/quantities.hpp"
#include "collectives/signature.hpp"

namespace ub::detail {
namespace {

using Reason = FixedText<sizeof(Fault::reason)>;
static_assert(sizeof(Fault::reason) == PeerLinks::max_notice_length);
static_assert(sizeof(Mailbox) <= MemoryDriver::mailbox_bytes);

bool is_set(Word& flag) { return std::atomic_ref(flag).load(std::memory_order_acquire) != 0; }

std::string_view name_of(Awaited awaited) {
  if (awaited == Awaited::header) return "to start the call";
  return awaited == Awaited::packets ? "to send its data" : "to finish its part";
}

std::string describe(const Fault& fault) {
  const auto code = static_cast<ErrorCode>(fault.code);
  if (code == ErrorCode::aborted) {
    return fmt::format("rank {} aborted: {}", fault.culprit,
                       std::bit_cast<Reason>(fault.reason).str());
  }
  const Signature ours = Signature::decode(fault.reporters_signature);
  const std::string call = fmt::format("call {}, {}", fault.sequence, ours.describe());
  switch (code) {
    case ErrorCode::mismatch:
      return fmt::format("in call {}, ranks disagree on {}", fault.sequence,
                         describe_difference(static_cast<int>(fault.reporter), ours,
                                             static_cast<int>(fault.culprit),
                                             Signature::decode(fault.culprits_signature)));
    case ErrorCode::timeout:
      return fmt::format(
          "rank {} timed out: rank {} waited {} for it {}, in {}", fault.culprit, fault.reporter,
          format_duration(std::chrono::milliseconds(fault.timeout_nanoseconds / 1'000'000)),
          name_of(fault.awaited), call);
    case ErrorCode::peer_lost:
      return fmt::format("rank {} has died or left: rank {} waited for it {}, in {}", fault.culprit,
                         fault.reporter, name_of(fault.awaited), call);
    default:
      return fmt::format("rank {} named a buffer that is outside its heap, in {}", fault.culprit,
                         call);
  }
}

}  // namespace

Health::Health(const ManagerCore& manager, std::uint64_t topic, Callback on_error)
    : mailbox_(manager.driver().memory->create_mailbox()),
      rank_(manager.rank()),
      topic_(topic),
      announce_(manager.links().announcer(topic)),
      manager_(manager.failure()),
      on_error_(std::move(on_error)) {}

std::optional<Error> Health::failure() {
  Mailbox& box = *mailbox();
  // Read first: a kernel of this communicator sets it after its report.
  const bool manager_has_failed = manager_->is_set();
  if (!is_set(box.has_report) && !is_set(box.has_request)) {
    if (!manager_has_failed) return std::nullopt;
    request_everywhere(
        fmt::format("another collective of its manager has failed: {}", manager_->cause().what()));
  }
  const std::scoped_lock lock(mutex_);
  if (!failure_) {
    const Fault& fault = is_set(box.has_report) ? box.report : box.request;
    failure_.emplace(static_cast<ErrorCode>(fault.code), describe(fault),
                     static_cast<int>(fault.culprit));
    manager_->note(*failure_);
  }
  return failure_;
}

void Health::check() {
  if (const auto error = failure()) throw Error(*error);
}

void Health::check_report() {
  if (is_set(mailbox()->has_report) || manager_->a_kernel_gave_up()) check();
}

void Health::abort(std::string_view reason) {
  request_everywhere(reason);
  failure();
}

void Health::request_everywhere(std::string_view reason) {
  request_abort(rank_, reason);
  announce_(reason);
}

void Health::request_abort(int rank, std::string_view reason) {
  Mailbox& box = *mailbox();
  if (const std::scoped_lock lock(mutex_); !is_set(box.has_request)) {
    box.request.code = static_cast<Word>(ErrorCode::aborted);
    box.request.culprit = rank;
    const Reason text(reason);
    std::memcpy(box.request.reason, &text, sizeof text);
    std::atomic_ref(box.has_request).store(1, std::memory_order_release);
  }
}

void Health::forget_on_error() {
  const std::scoped_lock lock(callback_mutex_);
  on_error_ = nullptr;
}

void Health::note_report() {
  if (is_set(mailbox()->has_report)) failure();
}

void Health::on_ranks_gone(std::uint32_t ranks) {
  std::atomic_ref(mailbox()->gone).store(ranks, std::memory_order_release);
}

void Health::on_notice(int rank, std::uint64_t topic, const std::string& text) {
  if (topic != topic_) return;
  request_abort(rank, text);
  failure();
}

void Health::on_tick() {
  const auto error = failure();
  if (!error) return;
  const std::scoped_lock lock(callback_mutex_);
  try {
    if (const Callback callback = std::exchange(on_error_, nullptr)) callback(*error);
  } catch (...) {  // NOLINT(bugprone-empty-catch): it has nowhere to go, and check() still throws.
  }
}

}  // namespace ub::detail
