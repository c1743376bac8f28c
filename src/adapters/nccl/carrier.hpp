#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

#include <userbuffers/communicator.hpp>

#include "adapters/nccl/meeting.hpp"
#include "adapters/nccl/spare_memory.hpp"
#include "adapters/nccl/tally.hpp"

namespace ub::detail::stand_in {

class Arena;

/// One rank's manager, which a communicator shares with those that are split from it.
struct Family {
  Family(UserBuffersManager made, std::uint64_t agreed_name)
      : manager(std::move(made)), name(agreed_name) {}
  Family(const Family&) = delete;
  Family& operator=(const Family&) = delete;
  ~Family() { tally_staged_calls(); }  // NOLINT(bugprone-exception-escape): it has a manager

  void tally_staged_calls() {
    const std::uint64_t calls = manager.usage().staged_calls;
    count_staged(calls - tallied.exchange(calls));
  }

  UserBuffersManager manager;
  std::uint64_t name;  ///< Alike on all of the manager's ranks.
  std::shared_ptr<Arena> arena;
  std::mutex setting_up;  ///< Held to make a sub-group, and to suspend or resume a communicator.
  std::atomic<std::uint64_t> tallied = 0;
};

/// What carries the calls of one rank of an NCCL communicator.
struct Carrier {
  std::shared_ptr<Family> family;
  Communicator communicator;
  std::shared_ptr<Meeting> meeting;
  int device;            ///< NCCL's number for the rank's GPU.
  std::size_t max_size;  ///< Of a carried collective. Alike on all ranks.
  std::chrono::milliseconds timeout;
  std::function<void(const Error&)> log_failure;  ///< Only the first time.
  SpareMemory spare{};

  std::byte* spare_memory(std::size_t bytes, Stream stream) {
    return spare.at_least(bytes, family->manager, stream);
  }

  /// Gives `stream` a turn among the carried calls: it waits for the earlier ones, and later ones
  /// wait for what it holds now. This is how a forwarded call keeps its place.
  void take_turn(Stream stream) { communicator.wait(std::span<Request>(), stream); }
};

}  // namespace ub::detail::stand_in
