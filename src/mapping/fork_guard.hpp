#pragma once

#include <span>
#include <vector>

#include "base/file_descriptor.hpp"

namespace ub::detail {

/// Keeps sockets out of forked children, which would hold them open after this process has gone
/// and so hide its end from the peers. The sockets outlive the guard.
class ForkGuard {
 public:
  explicit ForkGuard(std::span<const FileDescriptor> sockets);
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard();

 private:
  std::vector<int> numbers_;
};

}  // namespace ub::detail
