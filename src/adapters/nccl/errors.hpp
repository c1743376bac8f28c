#pragma once

// Errors in NCCL's terms: a Result, and a text for ncclGetLastError.

#include <stdexcept>
#include <string>
#include <string_view>

#include "adapters/nccl/abi.hpp"

namespace ub::detail::stand_in {

class Failure : public std::runtime_error {
 public:
  Failure(Result result, const std::string& text) : std::runtime_error(text), result_(result) {}

  [[nodiscard]] Result result() const noexcept { return result_; }

 private:
  Result result_;
};

/// Throws NCCL's own error, if `result` is one.
Result check(Result result);

/// The exception in flight.
Failure current_failure();

/// Makes this the process's last error, and gives its code.
Result report(const Failure& failure);

/// The stand-in's or NCCL's, whichever is newer.
std::string last_error();

/// Logs a warning. Many programs print only an error's code, and one that replays graphs never asks
/// for errors at all.
void warn(int rank, std::string_view text);

/// No exception may reach the program.
template <class Work>
Result guarded(Work work) {
  try {
    return work();
  } catch (...) {
    return report(current_failure());
  }
}

}  // namespace ub::detail::stand_in
