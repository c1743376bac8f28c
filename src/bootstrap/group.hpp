#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include <userbuffers/bootstrap.hpp>
#include <userbuffers/error.hpp>

#include "base/format.hpp"
#include "base/names.hpp"

namespace ub::detail {

/// Throws unless a group can have this many ranks.
void check_world_size(int world_size);

/// The code of an error that another process has told of, which may have sent anything.
ErrorCode code_from_peer(std::int32_t code);

/// Knows which ranks have reached a step. A bootstrap cannot tell why a rank does not come.
class Attendance {
 public:
  virtual ~Attendance() = default;

  /// Returns once every rank is about to gather for the same step. Throws if one never will.
  virtual void await_all(std::chrono::milliseconds timeout,
                         const std::function<void()>& while_waiting) = 0;
  /// Tells the other ranks that this one takes no further step. They throw `why`.
  virtual void withdraw(const Error& why) = 0;
  /// Why this rank has withdrawn, if it has.
  [[nodiscard]] virtual std::optional<Error> withdrawal() = 0;
};

/// Takes all ranks through set-up in steps. In each, a rank does some local work, and then either
/// all learn every rank's result or all throw the same error.
class Group {
 public:
  /// A sub-group gives the world rank of each of its ranks.
  Group(const Bootstrap& bootstrap, std::chrono::milliseconds timeout,
        std::vector<int> world_ranks = {});

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] std::chrono::milliseconds timeout() const noexcept { return timeout_; }
  /// The number by which the manager's links know a rank.
  [[nodiscard]] int world_rank(int rank) const {
    return world_ranks_.empty() ? rank : world_ranks_[rank];
  }
  [[nodiscard]] const std::function<void()>& while_waiting() const { return while_waiting_; }

  /// For a wait within a step. The other ranks are then still there to hear of its failure.
  [[nodiscard]] std::chrono::milliseconds step_timeout() const noexcept { return timeout_ / 2; }

  /// Every rank's result of `work`. `step` says what the ranks are doing, as in "reserving memory".
  template <class Work, class Result = std::invoke_result_t<Work>>
  std::vector<Result> gather(std::string_view step, Work work) {
    static_assert(std::is_trivially_copyable_v<Result> && sizeof(Result) <= sizeof(Payload));
    const std::vector<Payload> payloads = exchange(step, [&](Payload& payload) {
      const Result result = work();
      std::memcpy(payload.data(), &result, sizeof result);
    });
    std::vector<Result> results(payloads.size());
    for (std::size_t rank = 0; rank < results.size(); ++rank) {
      std::memcpy(static_cast<void*>(&results[rank]), payloads[rank].data(), sizeof(Result));
    }
    return results;
  }

  /// The same for results of any length.
  std::vector<std::string> gather_bytes(std::string_view step,
                                        const std::function<std::string()>& work);

  /// A step with no result.
  void agree(std::string_view step, const std::function<void()>& work) {
    exchange(step, [&](Payload& /*unused*/) { work(); });
  }

  /// Later steps wait with it before they gather. Every rank does this after the same step.
  void take_attendance(std::shared_ptr<Attendance> attendance) {
    attendance_ = std::move(attendance);
  }

  /// Forgets the earlier steps, and goes on over a bootstrap with the same rank and size.
  void restart(const Bootstrap& bootstrap);
  /// From now on a step waits for nobody, and gives this rank's result as that of every rank.
  void go_alone();
  /// From now on every step throws `why`.
  void break_off(const Error& why);
  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }

  /// Lets go of the user's callbacks. No step may follow.
  void close() noexcept;

 private:
  using Payload = std::array<std::byte, 256>;
  struct Record;

  std::vector<Payload> exchange(std::string_view step, const std::function<void(Payload&)>& work);
  void await_ranks(std::string_view step, const Record& mine);
  std::vector<Record> all_gather(std::string_view step, const Record& mine);

  int rank_;
  int size_;
  std::vector<int> world_ranks_;
  AllGather all_gather_;
  std::function<void()> while_waiting_;
  std::shared_ptr<Attendance> attendance_;
  std::chrono::milliseconds timeout_;
  /// Once the bootstrap itself has failed, the ranks' steps can no longer be paired.
  std::optional<Error> broken_;
  bool is_alone_ = false;
};

/// For `Group::gather_bytes`.
template <class Record>
std::string encode_records(const std::vector<Record>& records) {
  return {reinterpret_cast<const char*>(records.data()), records.size() * sizeof(Record)};
}

template <class Record>
std::vector<Record> decode_records(std::string_view bytes) {
  static_assert(std::is_trivially_copyable_v<Record>);
  std::vector<Record> records(bytes.size() / sizeof(Record));
  bytes.copy(reinterpret_cast<char*>(records.data()), records.size() * sizeof(Record));
  return records;
}

/// Throws unless every rank's record has the same `member`, which is an enumeration, a number, or
/// has a `str()`.
template <class Record, class Value>
void check_alike(std::string_view what, const std::vector<Record>& by_rank,
                 Value Record::* member) {
  const auto shown = [&](std::size_t rank) {
    if constexpr (std::is_enum_v<Value>) {
      return name_of(by_rank[rank].*member);
    } else if constexpr (std::is_class_v<Value>) {
      return (by_rank[rank].*member).str();
    } else {
      return by_rank[rank].*member;
    }
  };
  for (std::size_t rank = 1; rank < by_rank.size(); ++rank) {
    if (by_rank[rank].*member == by_rank[0].*member) continue;
    throw Error(ErrorCode::mismatch,
                fmt::format("ranks disagree on the {}: rank 0 has {}, rank {} has {}", what,
                            shown(0), rank, shown(rank)),
                static_cast<int>(rank));
  }
}

}  // namespace ub::detail
