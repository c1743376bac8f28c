#include "manager/member_gather.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "base/fixed_text.hpp"
#include "base/hash.hpp"
#include "base/quantities.hpp"
#include "base/stopwatch.hpp"

namespace ub::detail {

/// What a Notice holds. Its topic is its number.
struct MemberGather::Piece {
  using Reason = FixedText<512>;

  std::uint64_t group = 0;  ///< A hash of the members.
  FixedText<48> members;
  /// Unless 0, the sender has withdrawn, and the bytes are the Reason.
  std::int32_t error_code = 0;
  std::int32_t culprit = 0;
  std::array<std::byte, sizeof(Reason)> bytes{};
};

MemberGather::MemberGather(const Group& world, const PeerLinks& links,
                           std::shared_ptr<Attendance> attendance)
    : rank_(world.rank()),
      size_(world.size()),
      links_(links),
      send_(links.sender()),
      attendance_(std::move(attendance)),
      peers_(size_) {}

RankSet MemberGather::awaited() const {
  const std::scoped_lock lock(mutex_);
  return awaited_;
}

void MemberGather::withdraw(const Error& why) {
  std::unique_lock lock(mutex_);
  awaited_ = {};
  lock.unlock();
  attendance_->withdraw(why);
}

void MemberGather::check_not_withdrawn(const Roster& roster) const {
  if (const auto why = attendance_->withdrawal()) {
    throw Error(
        why->code(),
        fmt::format("{}; since then, set-up calls need a new manager or a recovery", why->what()),
        roster.set_up_rank_of(why->rank().value_or(rank_)));
  }
}

void MemberGather::all_gather(const Roster& roster, std::span<const std::byte> mine,
                              std::span<std::byte> all, std::chrono::milliseconds timeout,
                              const std::function<void()>& while_waiting) {
  check_not_withdrawn(roster);
  Piece piece{stable_hash(std::as_bytes(std::span(roster.members()))),
              decltype(Piece::members)(roster.describe())};
  std::vector<Piece> pieces(roster.members().size());
  try {
    for (std::size_t at = 0; at < mine.size(); at += piece.bytes.size()) {
      const std::size_t bytes = std::min(piece.bytes.size(), mine.size() - at);
      std::memcpy(piece.bytes.data(), &mine[at], bytes);
      exchange(roster, piece, pieces, timeout, while_waiting);
      for (std::size_t rank = 0; rank < pieces.size(); ++rank)
        std::memcpy(&all[rank * mine.size() + at], pieces[rank].bytes.data(), bytes);
    }
  } catch (const Error& error) {
    const std::optional<int> rank = error.rank();
    withdraw({error.code(), error.what(), rank ? roster.world_rank_of(*rank) : rank_});
    throw;
  } catch (...) {
    withdraw({ErrorCode::aborted, fmt::format("world rank {} stopped waiting", rank_), rank_});
    throw;
  }
}

void MemberGather::exchange(const Roster& roster, const Piece& mine, std::span<Piece> all,
                            std::chrono::milliseconds timeout,
                            const std::function<void()>& while_waiting) {
  std::vector<int> missing;
  std::unique_lock lock(mutex_);
  for (int rank = 0; const int member : roster.members()) {
    if (member == rank_) {
      all[rank++] = mine;
    } else {
      send(member, mine);
      missing.push_back(rank++);
    }
  }
  for (Stopwatch stopwatch;;) {
    std::erase_if(missing, [&](int rank) { return take(roster, rank, mine, all[rank]); });
    awaited_ = {};
    for (const int rank : missing) awaited_.add(roster.members()[rank]);
    if (missing.empty()) return;
    if (stopwatch.elapsed() > timeout) {
      throw Error(
          ErrorCode::timeout,
          fmt::format("{} did not arrive within {}", roster.name_of(roster.members()[missing[0]]),
                      format_duration(timeout)),
          missing[0]);
    }
    if (changed_.wait_for(lock, std::chrono::milliseconds(1)) != std::cv_status::timeout) continue;
    lock.unlock();
    check_not_withdrawn(roster);
    links_.hurry();
    try {
      if (while_waiting) while_waiting();
    } catch (const Error& error) {
      throw Error(error.code(), error.what());  // Its rank is not one of this group.
    }
    lock.lock();
  }
}

void MemberGather::send(int world_rank, const Piece& piece) {
  static_assert(sizeof(Piece) <= sizeof(Notice::words));
  Notice notice{.topic = peers_[world_rank].sent++, .subject = Notice::Subject::sub_group};
  std::memcpy(notice.words.data(), &piece, sizeof piece);
  send_(world_rank, notice);
}

bool MemberGather::take(const Roster& roster, int rank, const Piece& mine, Piece& theirs) {
  const int member = roster.members()[rank];
  Peer& peer = peers_[member];
  const auto next = peer.inbox.extract(peer.taken);
  if (next.empty()) {
    // What a rank sent before it left has come by now.
    if (!gone_.has(member)) return false;
    throw Error(ErrorCode::peer_lost, roster.name_of(member) + " has died or left", rank);
  }
  ++peer.taken;
  std::memcpy(static_cast<void*>(&theirs), next.mapped().words.data(), sizeof theirs);
  if (theirs.error_code != 0) {
    throw Error(code_from_peer(theirs.error_code),
                fmt::format("{} has given up: {}", roster.name_of(member),
                            std::bit_cast<Piece::Reason>(theirs.bytes).str()),
                roster.set_up_rank_of(theirs.culprit));
  }
  if (theirs.group == mine.group) return true;
  throw Error(ErrorCode::mismatch,
              fmt::format("ranks disagree on the group: world rank {} has the ranks {}, world rank "
                          "{} has {}",
                          rank_, mine.members.str(), member, theirs.members.str()),
              rank);
}

void MemberGather::on_ranks_gone(const RankSet& ranks) {
  const std::scoped_lock lock(mutex_);
  gone_ = ranks;
}

void MemberGather::on_notice(int rank, const Notice& notice) {
  if (notice.subject != Notice::Subject::sub_group) return;
  const std::scoped_lock lock(mutex_);
  peers_[rank].inbox.emplace(notice.topic, notice);
  changed_.notify_all();
}

// The roll call tells of a withdrawal too, but its news can overtake this rank's last piece.
void MemberGather::on_tick(std::chrono::nanoseconds /*passed*/) {
  const auto why = has_told_of_withdrawal_ ? std::nullopt : attendance_->withdrawal();
  if (!why) return;
  has_told_of_withdrawal_ = true;
  const Piece last{.members = {},
                   .error_code = static_cast<std::int32_t>(why->code()),
                   .culprit = why->rank().value_or(rank_),
                   .bytes = std::bit_cast<decltype(Piece::bytes)>(Piece::Reason(why->what()))};
  const std::scoped_lock lock(mutex_);
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_) send(peer, last);
  }
}

}  // namespace ub::detail
