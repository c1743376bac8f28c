#pragma once

#include "support/gpu.hpp"
#include "support/prepared.hpp"

namespace ub::test {

/// A trial's sum of `count` f32 as a graph. The host has none, so there it runs the kernel again
/// with the parameters that it got once, and passes the communicator's own checks by, as a graph
/// does.
class Replay {
 public:
  Replay(const Rank& rank, Communicator& comm, const Trial& trial, std::size_t count)
      : rank_(rank),
        comm_(comm),
        trial_(trial),
        call_(prepared_sum(comm, trial, count, rank.stream())) {
    if (rank.on_gpu()) graph_ = gpu::capture(rank.stream(), [&] { trial.enqueue(comm); });
  }

  /// Replays, waits and verifies.
  [[nodiscard]] testing::AssertionResult run() const {
    if (graph_) {
      graph_(rank_.stream());
    } else {
      const auto& links = detail::Access::core(comm_)->links();
      const auto launcher = detail::host_launcher(1);
      // A graph has copies of its own. Here, other calls have used their place meanwhile.
      if (const detail::LongLists& lists = call_.launch.lists; !lists.bytes().empty())
        launcher->store(lists.place(), lists.bytes(), {});
      launcher->launch(call_, call_.launch, links ? links->port_to_serve() : nullptr, {});
    }
    comm_.synchronize(rank_.stream());
    return trial_.verify();
  }

 private:
  const Rank& rank_;
  Communicator& comm_;
  const Trial& trial_;
  detail::Prepared<collective::AllReduce> call_;
  gpu::Graph graph_;
};

}  // namespace ub::test
