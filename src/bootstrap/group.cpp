#include "bootstrap/group.hpp"

#include <algorithm>
#include <cstdint>
#include <new>
#include <span>
#include <string>

#include "base/fail.hpp"
#include "base/file_descriptor.hpp"
#include "base/fixed_text.hpp"
#include "base/limits.hpp"
#include "config.hpp"

namespace ub::detail {
namespace {

/// The exception in flight, as an Error.
Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ErrorCode::out_of_memory, "the host is out of memory"};
  } catch (const std::exception& error) {
    return {ErrorCode::system, error.what()};
  } catch (...) {
    return {ErrorCode::system, "an exception that is no std::exception"};
  }
}

}  // namespace

/// Every step sends one of these, so ranks that are in different steps still meet and can say so.
/// Its size and its first member must stay as they are, for the same between versions.
struct Group::Record {
  FixedText<24> version;
  std::int32_t rank = 0;
  std::int32_t error_code = 0;
  FixedText<64> step;
  FixedText<672> error_text;
  Payload payload{};

  /// Where it has an `error_code`.
  [[nodiscard]] Error error() const {
    return {static_cast<ErrorCode>(error_code),
            fmt::format("rank {} failed while {}: {}", rank, step.str(), error_text.str()), rank};
  }
};

void check_world_size(int world_size) {
  if (world_size < 1 || world_size > max_world_ranks) {
    fail(ErrorCode::invalid_argument, "a group has 1 to {} ranks, not {}", max_world_ranks,
         world_size);
  }
}

ErrorCode code_from_peer(std::int32_t code) {
  const bool is_known = code > 0 && code <= static_cast<std::int32_t>(ErrorCode::io);
  return is_known ? static_cast<ErrorCode>(code) : ErrorCode::system;
}

Group::Group(const Bootstrap& bootstrap, std::chrono::milliseconds timeout,
             std::vector<int> world_ranks)
    : rank_(bootstrap.rank()),
      size_(bootstrap.world_size()),
      world_ranks_(std::move(world_ranks)),
      all_gather_(bootstrap.all_gather()),
      while_waiting_(bootstrap.while_waiting()),
      timeout_(timeout) {
  if (!all_gather_) fail(ErrorCode::invalid_argument, "the bootstrap has been moved from");
}

void Group::restart(const Bootstrap& bootstrap) {
  all_gather_ = bootstrap.all_gather();
  while_waiting_ = bootstrap.while_waiting();
  attendance_.reset();
  broken_.reset();
  is_alone_ = false;
}

void Group::go_alone() {
  close();
  attendance_.reset();
  broken_.reset();
  is_alone_ = true;
}

void Group::break_off(const Error& why) {
  if (attendance_ && !attendance_->withdrawal()) attendance_->withdraw(why);
  attendance_.reset();
  broken_ = why;
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if the host is out of memory
void Group::close() noexcept {
  if (attendance_ && !attendance_->withdrawal()) {
    attendance_->withdraw(
        {ErrorCode::peer_lost, fmt::format("rank {} has destroyed its manager", rank_), rank_});
  }
  all_gather_ = nullptr;
  while_waiting_ = nullptr;
}

void Group::await_ranks(std::string_view step, const Record& mine) {
  if (const auto cause = attendance_->withdrawal(); cause && mine.error_code != 0) {
    const Error own = mine.error();
    throw Error(own.code(), own.what(), cause->rank());
  }
  try {
    attendance_->await_all(timeout_, while_waiting_);
  } catch (...) {
    const Error cause = current_error();
    attendance_->withdraw(
        cause.rank()
            ? cause
            : Error(cause.code(), fmt::format("rank {} stopped waiting: {}", rank_, cause.what()),
                    rank_));
    throw Error(cause.code(), fmt::format("set-up failed while {}: {}", step, cause.what()),
                cause.rank());
  }
}

std::vector<Group::Record> Group::all_gather(std::string_view step, const Record& mine) {
  static_assert(sizeof(Record) == 1024);
  if (attendance_) await_ranks(step, mine);
  std::vector<Record> all(static_cast<std::size_t>(size_));
  try {
    all_gather_(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)),
                timeout_);
    for (int rank = 0; rank < size_; ++rank) {
      const Record& record = all[static_cast<std::size_t>(rank)];
      if (record.rank != rank || record.version.str().empty()) {
        fail(ErrorCode::system, "its all-gather did not put rank {}'s bytes in place {}", rank,
             rank);
      }
    }
  } catch (...) {
    const Error cause = current_error();
    const Error& error = broken_.emplace(
        cause.code(),
        fmt::format("{} failed while {}: {}", world_ranks_.empty() ? "the bootstrap" : "set-up",
                    step, cause.what()),
        cause.rank());
    if (attendance_) {
      attendance_->withdraw({error.code(), fmt::format("on rank {}, {}", rank_, error.what()),
                             error.rank().value_or(rank_)});
    }
    throw Error(error);
  }
  return all;
}

std::vector<std::string> Group::gather_bytes(std::string_view step,
                                             const std::function<std::string()>& work) {
  std::string mine;
  const auto lengths = gather(step, [&] { return (mine = work()).size(); });
  std::vector<std::string> all(lengths.size());
  const std::size_t longest = std::ranges::max(lengths);
  if (longest > 1 << 20) fail(ErrorCode::system, "a rank offers {} bytes while {}", longest, step);
  mine.resize(longest);
  using Piece = std::array<char, sizeof(Payload)>;
  for (std::size_t at = 0; at < longest; at += sizeof(Piece)) {
    const auto pieces = gather(step, [&] {
      Piece piece{};
      mine.copy(piece.data(), piece.size(), at);
      return piece;
    });
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      all[rank].append(pieces[rank].data(),
                       std::min(sizeof(Piece), lengths[rank] - all[rank].size()));
    }
  }
  return all;
}

std::vector<Group::Payload> Group::exchange(std::string_view step,
                                            const std::function<void(Payload&)>& work) {
  if (broken_) throw Error(*broken_);
  plug_standard_descriptors();
  Record mine{FixedText<24>(UB_VERSION), rank_, 0, FixedText<64>(step), {}, {}};
  try {
    work(mine.payload);
  } catch (...) {
    const Error error = current_error();
    mine.error_code = static_cast<std::int32_t>(error.code());
    mine.error_text = FixedText<672>(error.what());
  }

  if (is_alone_ && mine.error_code != 0) throw mine.error();
  if (is_alone_) return std::vector(size_, mine.payload);

  const std::vector<Record> all = all_gather(step, mine);
  const Record& first = all.front();
  for (const Record& record : all) {
    if (record.version != first.version) {
      throw Error(ErrorCode::mismatch,
                  fmt::format("rank 0 runs userbuffers {} and rank {} runs {}", first.version.str(),
                              record.rank, record.version.str()),
                  record.rank);
    }
  }
  // A failure comes first, since a rank that refuses a call never reaches that call's steps.
  if (const auto failed = std::ranges::find_if(all, &Record::error_code); failed != all.end()) {
    // A rank that ended its own part and then died or stalled may be the cause. This names it.
    all_gather(step, mine);
    throw failed->error();
  }
  std::vector<Payload> payloads;
  for (const Record& record : all) {
    if (record.step != first.step) {
      throw Error(ErrorCode::mismatch,
                  fmt::format("rank 0 is {} while rank {} is {}", first.step.str(), record.rank,
                              record.step.str()),
                  record.rank);
    }
    payloads.push_back(record.payload);
  }
  return payloads;
}

}  // namespace ub::detail
