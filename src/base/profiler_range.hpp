#pragma once

namespace ub::detail {

/// An NVTX range in the domain "userbuffers". With no profiler it costs two branches.
class ProfilerRange {
 public:
  explicit ProfilerRange(const char* name) noexcept;
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange();  // NOLINT(performance-trivially-destructible): with NVTX it is not
};

}  // namespace ub::detail
