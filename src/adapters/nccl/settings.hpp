#pragma once

// The settings that only `ub-run` reads. A bad value of one of our own throws.

#include <cstddef>
#include <cstdlib>

#include "base/fail.hpp"
#include "base/quantities.hpp"
#include "base/settings.hpp"

namespace ub::detail::stand_in {

/// A collective with a larger message goes to NCCL. The library has been measured up to the
/// default. Far above that, NCCL's use of multicast counts for more than latency does.
inline std::size_t max_carried_size() {
  const std::string text = from_environment("RUN_MAX_SIZE").value_or("64M");
  if (const auto size = parse_size(text)) return *size;
  fail(ErrorCode::invalid_argument,
       "USERBUFFERS_RUN_MAX_SIZE is \"{}\", but takes: a size such as 64M or 1.5 GiB", text);
}

inline bool wants_report() {
  const std::string text = from_environment("RUN_REPORT").value_or("off");
  const std::string word = normalized(text);
  if (word == "on" || word == "off") return word == "on";
  fail(ErrorCode::invalid_argument, "USERBUFFERS_RUN_REPORT is \"{}\", but takes: on, off", text);
}

/// Whether NCCL registers memory from cudaMalloc. It puts its configuration files' settings into
/// the environment when it makes its first communicator.
inline bool nccl_registers_legacy_memory() {
  const char* text = std::getenv("NCCL_LEGACY_CUDA_REGISTER");
  return text != nullptr && std::strtoll(text, nullptr, 0) != 0;
}

}  // namespace ub::detail::stand_in
