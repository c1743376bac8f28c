#pragma once

// The slow side of the protocol: deciding that a wait is hopeless, and telling everybody.

#include <userbuffers/wait_loop.hpp>

#include "protocol/call.hpp"
#include "protocol/primitives.hpp"

namespace ub::detail {

/// A wait may go on.
inline constexpr auto no_fault = static_cast<ErrorCode>(0);
/// The error word is set, so the cause is already known. `give_up` finds it.
inline constexpr auto known_fault = static_cast<ErrorCode>(-1);
/// A call began on this rank before the one ahead of it had ended.
inline constexpr ErrorCode overlap = ErrorCode::invalid_state;

/// Once a wait is this long, its rank tells whom it waits for, and the wait goes by the mailbox's
/// clock. The device's own would also count the time in which the whole job was suspended.
inline constexpr Word long_wait_nanoseconds = 10'000'000;
/// Marks the start of a wait as a time of the mailbox's clock.
inline constexpr Word by_mailbox_clock = Word{1} << 63;

/// One thread in each interval reads host memory, and passes on what it finds to the others. It
/// tells the host whom it is `waiting` for.
template <int Most>
UB_DEVICE void relay_mailbox(const Team& team, Word now, Word sequence,
                             const RankBits<Most>& waiting) {
  constexpr int words = RankBits<Most>::word_count;
  Control& own = *team.own;
  Word* last_poll = &own.last_polls[words == 1 ? 0 : 1];
  const Word interval = now >> 18;
  if (load_relaxed(last_poll) == interval || exchange_locally(last_poll, interval) == interval)
    return;
  std::uint32_t gone[words];
  UB_UNROLL
  for (int i = 0; i < words; ++i) {
    if (waiting.words[i] != 0)
      store_relaxed(&team.mailbox->waiting[i], sequence << 32 | waiting.words[i]);
    gone[i] = static_cast<std::uint32_t>(load_acquire(&team.mailbox->gone[i]));
  }
  // In this order: a rank that aborts and then leaves is reported with its reason.
  if (load_acquire(&team.mailbox->has_request) != 0) {
    store_release(&team.shared->error, Board::see_request);
  }
  UB_UNROLL
  for (int i = 0; i < words; ++i) store_release(&own.gone[i], gone[i]);
  store_relaxed(&own.timeout_nanoseconds, load_relaxed(&team.mailbox->timeout_nanoseconds));
  store_relaxed(&own.running_nanoseconds, load_relaxed(&team.mailbox->running_nanoseconds));
}

/// Those of `ranks` that are known to have died or left.
template <int Most>
UB_DEVICE RankBits<Most> gone_among(const Team& team, RankBits<Most> ranks) {
  UB_UNROLL
  for (int i = 0; i < ranks.word_count; ++i) ranks.words[i] &= load_acquire(&team.own->gone[i]);
  return ranks;
}

UB_DEVICE bool has_run_out(Word waited, const Word* timeout_nanoseconds, Awaited awaited) {
  // The clock moves in ticks, of which the first may have begun before the wait.
  const Word limit = load_relaxed(timeout_nanoseconds) + longest_tick_nanoseconds;
  // Results may be late because their sender waits too. It gets the time to say for whom.
  return waited > limit + (awaited == Awaited::results ? limit / 8 + longest_tick_nanoseconds : 0);
}

/// How long a wait has lasted. It moves `since` to the mailbox's clock when the wait becomes long.
UB_DEVICE Word time_waited(const Team& team, Word now, Word& since) {
  if ((since & by_mailbox_clock) == 0) {
    if (now < since + long_wait_nanoseconds) return now > since ? now - since : 0;
    // Not from the relayed copy, which is old if no thread has run meanwhile.
    since = load_relaxed(&team.mailbox->running_nanoseconds) | by_mailbox_clock;
  }
  const Word clock = load_relaxed(&team.own->running_nanoseconds) | by_mailbox_clock;
  return long_wait_nanoseconds + (clock > since ? clock - since : 0);
}

/// Whether to stop waiting for the ranks in `missing`. What a rank wrote before it left is visible
/// after this, so the caller looks once more before it gives up.
template <int Most>
UB_DEVICE ErrorCode judge_wait(const Team& team, Word sequence, const RankBits<Most>& missing,
                               Word& since, Awaited awaited) {
  const Word now = now_nanoseconds();
  if (since == 0) since = now;
  const Word waited = time_waited(team, now, since);
  if (waited > 500'000) {
    const bool is_long = waited >= long_wait_nanoseconds;
    relay_mailbox(team, now, sequence, is_long ? missing : RankBits<Most>{});
    if (!gone_among(team, missing).is_empty()) return ErrorCode::peer_lost;
    // The copy may be older than a time-out that was raised.
    if (has_run_out(waited, &team.own->timeout_nanoseconds, awaited) &&
        has_run_out(waited, &team.mailbox->timeout_nanoseconds, awaited)) {
      return ErrorCode::timeout;
    }
  }
  if (load_relaxed(&team.shared->error) != 0) return known_fault;
  back_off(waited);
  return no_fault;
}

UB_DEVICE void copy_fault(Fault* to, const Fault* from) {
  UB_NO_UNROLL
  for (std::size_t i = 0; i < sizeof(Fault) / sizeof(Word); ++i) {
    store_relaxed(reinterpret_cast<Word*>(to) + i,
                  load_relaxed(reinterpret_cast<const Word*>(from) + i));
  }
}

UB_DEVICE void describe_fault(const Call& call, Word sequence, ErrorCode code, int culprit,
                              Awaited awaited, Fault& fault) {
  const Team& team = call.team;
  fault.code = static_cast<Word>(code);
  fault.reporter = team.rank;
  fault.culprit = culprit;
  fault.sequence = sequence;
  fault.awaited = awaited;
  fault.timeout_nanoseconds = load_relaxed(&team.mailbox->timeout_nanoseconds);
  // Only a mismatch within the node uses the culprit's signature.
  for (int i = 0; i < field::signature; ++i) {
    fault.reporters_signature[i] = call.header[i];
    fault.culprits_signature[i] =
        payload_of(load_packet(&team.shared->headers[sequence & 1][culprit % max_node_ranks][i]));
  }
  fault.reporters_signature[field::digest] |= load_relaxed(&team.own->entry[entry::refusals]);
}

/// Returns once every rank's error word is set. Only then may the caller overwrite its buffers or
/// hand them back: a peer that goes on to read them is sure to see its error word afterwards.
/// That holds for a fault that was only heard of too, whose finder may not have reached everybody.
/// Where the fault is new, `describe(fault)` fills it in.
template <class Describe>
UB_DEVICE void tell_every_rank(const Team& team, Describe describe) {
  Control& own = *team.own;
  const Word state = load_relaxed(&own.error);
  if (state == Board::alone) return;
  if (state == Board::asleep) {
    store_release(&team.mailbox->ran_asleep, 1);
    if (load_acquire(&team.mailbox->traps) != 0) end_context();
    return;
  }
  if (load_relaxed(&own.claimed) != 0 || exchange_locally(&own.claimed, 1) != 0) {
    // The thread that claimed it is running, and waits for nothing.
    while (load_acquire(&own.published) == 0) back_off(1'000'000);
    return;
  }

  Fault* faults = team.shared->faults;
  Fault* fault = &faults[team.rank];
  fence();  // The caller may have seen the error on a further board, which is written later.
  const Word error = load_acquire(&team.shared->error);
  if (error == 0) {
    describe(*fault);
  } else {
    copy_fault(fault, error > max_node_ranks ? &team.mailbox->request : &faults[error - 1]);
  }
  UB_NO_UNROLL
  for (int peer = 0; peer < team.size; ++peer) {
    if (peer != team.rank) copy_fault(&team.controls[peer]->faults[team.rank], fault);
    UB_NO_UNROLL
    for (unsigned board = 0; board <= team.last_board; ++board)
      store_release(&team.controls[peer]->board(board).error, team.rank + 1);
  }
  store_release(&own.error, team.rank + 1);
  copy_fault(&team.mailbox->report, fault);
  store_release(&team.mailbox->has_report, 1);
  store_release(team.manager_failed, 1);
  fence();
  store_release(&own.published, 1);
  if (load_relaxed(&team.mailbox->traps) != 0) end_context();
}

UB_DEVICE_OUT_OF_LINE void give_up(const Call& call, Word sequence, ErrorCode code, int culprit,
                                   Awaited awaited) {
  tell_every_rank(call.team, [&](Fault& fault) {
    describe_fault(call, sequence, code, culprit, awaited, fault);
  });
}

/// The same for a fault whose two signatures are not those of the headers.
UB_DEVICE_OUT_OF_LINE void give_up_over(const Team& team, Word sequence, ErrorCode code,
                                        int culprit, const Word* ours, const Word* theirs,
                                        Awaited awaited = Awaited::chunks) {
  tell_every_rank(team, [&](Fault& fault) {
    fault.code = static_cast<Word>(code);
    fault.reporter = team.rank;
    fault.culprit = culprit;
    fault.sequence = sequence;
    fault.awaited = awaited;
    fault.timeout_nanoseconds = load_relaxed(&team.mailbox->timeout_nanoseconds);
    for (int i = 0; i < field::signature; ++i) {
      fault.reporters_signature[i] = ours[i];
      fault.culprits_signature[i] = theirs[i];
    }
  });
}

/// What becomes of a wait that has used up its spins. Where none are left, it must give up.
struct Verdict {
  WaitState wait;
  ErrorCode code;
  int culprit;
};

template <int Most>
UB_DEVICE Verdict verdict_on(const Team& team, Word sequence, WaitState wait,
                             RankBits<Most> missing, Awaited awaited) {
  const ErrorCode code = judge_wait(team, sequence, missing, wait.since, awaited);
  wait = wait.after_judgement(code != no_fault, missing.digest(), spins_per_check);
  if (wait.spins != 0) return {wait, code, 0};
  return {wait, code,
          (code == ErrorCode::peer_lost ? gone_among(team, missing) : missing).lowest()};
}

/// Gives the verdict's wait, and gives up if that says so. It is out of line because a kernel has
/// many waits, and has to fetch or jump over the code of each.
template <int Most>
UB_DEVICE_OUT_OF_LINE WaitState reconsider(const Call& call, Word sequence, WaitState wait,
                                           RankBits<Most> missing, Awaited awaited) {
  const Verdict verdict = verdict_on(call.team, sequence, wait, missing, awaited);
  if (verdict.wait.spins == 0) give_up(call, sequence, verdict.code, verdict.culprit, awaited);
  return verdict.wait;
}

}  // namespace ub::detail
