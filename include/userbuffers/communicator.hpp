#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <userbuffers/error.hpp>
#include <userbuffers/export.hpp>
#include <userbuffers/manager.hpp>
#include <userbuffers/options.hpp>
#include <userbuffers/types.hpp>

namespace ub {

namespace detail {
class CommunicatorCore;
}

/// A member that is left out comes from the manager.
struct CommunicatorOptions {
  std::optional<std::chrono::milliseconds> timeout{};
  std::optional<Algorithm> algorithm{};
  std::optional<int> max_blocks{};
  /// Called once, on a thread of the library's, soon after the communicator fails. For programs
  /// that only replay graphs. It should return quickly: that thread also watches the peers, and
  /// the communicator's destructor waits for a callback that is running. It is not called after.
  std::function<void(const Error&)> on_error{};
};

/// Ranks must agree on all of these.
struct CallOptions {
  ReduceOp op = ReduceOp::sum;
  std::uint64_t tag = 0;  ///< The caller's own, such as a layer or step number.
};

/// Runs collectives over a manager's ranks, and may outlive the manager.
///
/// Calls on one communicator run one at a time. The library orders eager calls, and those within
/// one capture, whatever their streams. The caller orders graph replays, alike on all ranks. Two
/// communicators run side by side.
///
/// After a mismatch, time-out, lost peer or abort, kernels return, floating-point output that they
/// could not finish is NaN, and every later call, `check` and `synchronize` throws. The manager's
/// other communicators abort. To go on, the survivors make a new manager.
class USERBUFFERS_API Communicator {
 public:
  /// Collective.
  explicit Communicator(UserBuffersManager& manager, const CommunicatorOptions& options = {});

  /// Makes a communicator for every rank of a group, from one thread.
  [[nodiscard]] static std::vector<Communicator> create_all(
      std::span<UserBuffersManager> managers, const CommunicatorOptions& options = {});

  Communicator(Communicator&& other) noexcept;
  Communicator& operator=(Communicator&& other) noexcept;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  /// Local, and never waits on a peer or a stream. Calls that are queued or captured still run.
  ~Communicator();

  /// Reduces `count` elements over all ranks, into every rank's `output`. Collective.
  ///
  /// On CUDA it only enqueues, and can be captured. On the host it returns when the work is done,
  /// and throws if that failed. The buffers are the same or disjoint, at any alignment. One in the
  /// heap is used in place and any other is staged; ranks may differ in this. Floating-point sums
  /// accumulate in fp32 (f64 in f64) in rank order, and round once.
  ///
  /// A bad argument throws before anything is launched. The peers still wait for the call, so make
  /// it again or `abort`.
  void all_reduce(const void* input, void* output, std::size_t count, DataType type,
                  Stream stream = {}, const CallOptions& options = {});

  /// Waits for `stream`, then does `check`. Local.
  void synchronize(Stream stream = {});

  /// Throws if the communicator has failed. Local, and does not wait.
  void check() const;

  /// Fails the communicator on every rank, with `reason` in their errors. For a rank that has to
  /// skip a call. Local, from any thread.
  void abort(std::string_view reason);

  [[nodiscard]] int rank() const;
  [[nodiscard]] int world_size() const;

 private:
  friend struct detail::Access;

  explicit Communicator(std::shared_ptr<detail::CommunicatorCore> core) noexcept;

  std::shared_ptr<detail::CommunicatorCore> core_;
};

}  // namespace ub
