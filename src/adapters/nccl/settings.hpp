#pragma once

// The settings that only `ub-run` reads. A bad value of one of our own throws.

#include <cstddef>
#include <cstdlib>
#include <optional>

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

/// One of NCCL's own settings, or nothing if it is no number. NCCL puts the settings of its files
/// into the environment when it makes its first communicator.
inline std::optional<long long> nccl_setting(const char* variable) {
  const char* text = std::getenv(variable);
  if (text == nullptr) return {};
  char* end = nullptr;
  const long long value = std::strtoll(text, &end, 0);
  return end == text ? std::nullopt : std::optional(value);
}

/// Whether NCCL registers memory from cudaMalloc.
inline bool nccl_registers_legacy_memory() {
  return nccl_setting("NCCL_LEGACY_CUDA_REGISTER").value_or(0) != 0;
}

/// Whether NCCL orders a graph's replays with other calls. A variable of 0 or 1 beats the config.
inline bool nccl_mixes_graphs(bool by_config) {
  const auto setting = nccl_setting("NCCL_GRAPH_MIXING_SUPPORT");
  return setting == 1 || (setting != 0 && by_config);
}

}  // namespace ub::detail::stand_in
