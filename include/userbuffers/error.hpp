#pragma once

#include <optional>
#include <stdexcept>
#include <string>

#include <userbuffers/export.hpp>

namespace ub {

/// The values are fixed. Later releases may add more.
enum class ErrorCode {
  invalid_argument = 1,  ///< A bad argument or setting. Nothing was launched or changed.
  invalid_state = 2,     ///< The object cannot do this now: ended, moved from, busy or failed.
  out_of_memory = 3,     ///< The heap, the device or the host is full.
  unsupported = 4,       ///< This build or this machine cannot do what was asked.
  system = 5,            ///< The operating system, CUDA or the bootstrap failed.
  mismatch = 6,          ///< Ranks disagree on a call or a setting.
  timeout = 7,           ///< A rank did not arrive in time.
  peer_lost = 8,         ///< A rank died, or left before a call that it had to make.
  aborted = 9,           ///< A rank called Communicator::abort.
  io = 10,               ///< A file could not be opened or read.
};

/// What the library throws. It never exits or aborts.
class USERBUFFERS_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message, std::optional<int> rank = std::nullopt)
      : Error(code, message, rank, rank) {}
  Error(ErrorCode code, const std::string& message, std::optional<int> rank,
        std::optional<int> group_rank)
      : std::runtime_error(message), code_(code), rank_(rank), group_rank_(group_rank) {}

  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

  /// The rank that failed, left, was late or disagreed, where one is known. It is numbered as in
  /// the manager.
  [[nodiscard]] std::optional<int> rank() const noexcept { return rank_; }
  /// The same rank, numbered as in the sub-group that threw. Nothing if it is no member of that.
  [[nodiscard]] std::optional<int> group_rank() const noexcept { return group_rank_; }

 private:
  ErrorCode code_;
  std::optional<int> rank_;
  std::optional<int> group_rank_;
};

}  // namespace ub
