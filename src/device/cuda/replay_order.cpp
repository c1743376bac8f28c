// A replay waits for an event, and records it, through nodes of its graph. CUDA takes both as of
// the graph's launch, so one event can pass from each launch or eager call to the next.

#include "device/cuda/replay_order.hpp"

#include <utility>
#include <vector>

namespace ub::detail {
namespace {

using Scope = CudaContext::Scope;

constexpr std::string_view step = "ordering a graph's replays";

/// Where a stream's capture stands.
struct Frontier {
  cudaGraph_t graph = nullptr;
  const cudaGraphNode_t* nodes = nullptr;  ///< What the stream's next work would follow.
  std::size_t count = 0;
};

// CUDA 13 has given these calls a parameter for the kinds of the edges.
Frontier frontier_of(Stream stream) {
  Frontier found;
  cudaStreamCaptureStatus status{};
#if CUDART_VERSION >= 13000
  const cudaGraphEdgeData* kinds = nullptr;
  check_cuda(cudaStreamGetCaptureInfo(stream.handle(), &status, nullptr, &found.graph, &found.nodes,
                                      &kinds, &found.count),
             step);
#else
  check_cuda(cudaStreamGetCaptureInfo(stream.handle(), &status, nullptr, &found.graph, &found.nodes,
                                      &found.count),
             step);
#endif
  return found;
}

template <class Change>
void change_edge(Change change, cudaGraph_t graph, cudaGraphNode_t from, cudaGraphNode_t to) {
#if CUDART_VERSION >= 13000
  check_cuda(change(graph, &from, &to, nullptr, 1), step);
#else
  check_cuda(change(graph, &from, &to, 1), step);
#endif
}

/// A graph records the event once, beside the work that follows its last call. A node between the
/// calls would keep each kernel from starting early.
class CudaTurn final : public ReplayOrder::Turn {
 public:
  CudaTurn(CudaContext& context, cudaEvent_t event) : context_(context), event_(event) {}

  void extend(Stream stream) override {
    const Scope scope(context_);
    auto [graph, nodes, count] = frontier_of(stream);
    // A change to the graph may invalidate `nodes`.
    const std::vector<cudaGraphNode_t> last(nodes, nodes + count);
    if (end_ == nullptr)
      check_cuda(cudaGraphAddEventRecordNode(&end_, graph, nullptr, 0, event_), step);
    for (; !before_end_.empty(); before_end_.pop_back())
      change_edge(cudaGraphRemoveDependencies, graph, before_end_.back(), end_);
    for (cudaGraphNode_t node : last) {
      change_edge(cudaGraphAddDependencies, graph, node, end_);
      before_end_.push_back(node);
    }
  }

 private:
  CudaContext& context_;
  cudaEvent_t event_;
  cudaGraphNode_t end_ = nullptr;
  std::vector<cudaGraphNode_t> before_end_;
};

class CudaReplayOrder final : public ReplayOrder {
 public:
  CudaReplayOrder(CudaContext& context, cudaEvent_t earlier, EventPointer keeps_earlier)
      : context_(context), earlier_(earlier), keeps_earlier_(std::move(keeps_earlier)) {
    const Scope scope(context_);
    event_ = make_event();
  }
  CudaReplayOrder(const CudaReplayOrder&) = delete;
  CudaReplayOrder& operator=(const CudaReplayOrder&) = delete;

  ~CudaReplayOrder() override {
    const Scope scope(context_);
    cudaEventDestroy(event_);
  }

  void before_eager(Stream stream) override {
    const Scope scope(context_);
    check_cuda(cudaStreamWaitEvent(stream.handle(), event_), step);
  }

  void after_eager(Stream stream) override {
    const Scope scope(context_);
    check_cuda(cudaEventRecord(event_, stream.handle()), step);
  }

  std::unique_ptr<Turn> begin_turn(Stream stream) override {
    const Scope scope(context_);
    // Even once it is done: CUDA updates a graph only from one of the same shape.
    if (earlier_ != nullptr)
      check_cuda(cudaStreamWaitEvent(stream.handle(), earlier_, cudaEventWaitExternal), step);
    check_cuda(cudaStreamWaitEvent(stream.handle(), event_, cudaEventWaitExternal), step);
    return std::make_unique<CudaTurn>(context_, event_);
  }

 private:
  CudaContext& context_;
  cudaEvent_t earlier_;
  EventPointer keeps_earlier_;
  cudaEvent_t event_ = nullptr;
};

}  // namespace

std::unique_ptr<ReplayOrder> cuda_replay_order(CudaContext& context, cudaEvent_t earlier,
                                               EventPointer keeps_earlier) {
  return std::make_unique<CudaReplayOrder>(context, earlier, std::move(keeps_earlier));
}

}  // namespace ub::detail
