#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "platform.hpp"
#include "workload.hpp"

namespace ub::bench {

/// Something that is timed, with the buffers on which it does best.
struct Contender {
  enum class Role { ours, peer, floor };

  std::string name;
  Role role{};
  std::shared_ptr<void> input;
  std::shared_ptr<void> output;
  std::function<void(const void* input, void* output, const Workload&)> enqueue;
  std::function<bool(const Workload&)> supports = [](const Workload&) { return true; };
};

/// The contenders, and a line for each thing that a reader should know of them.
struct Field {
  std::vector<Contender> contenders;
  std::vector<std::string> notes;
  std::string nccl;  ///< The version and file of the NCCL that was loaded.
};

/// Each is collective, and adds a contender on all ranks or on none. Buffers have `bytes`.
void add_mpi(Field& field, Platform& platform, std::size_t bytes);
void add_nccl(Field& field, Platform& platform, std::size_t bytes);

}  // namespace ub::bench
