#include <utility>

#include "base/thread.hpp"
#include "device/cuda/context.hpp"
#include "device/cuda/reaper.hpp"
#include "device/cuda/replay_order.hpp"

namespace ub::detail {
namespace {

using Scope = CudaContext::Scope;

class CudaEvent final : public Event {
 public:
  /// An event of a capture stays out of the pool: the capture refers to it until it ends, and CUDA
  /// does not guard that against another thread that records the event in a capture of its own.
  CudaEvent(CudaContext& context, bool is_captured)
      : context_(context),
        is_pooled_(!is_captured),
        handle_(is_pooled_ ? context.take_event() : make_event()) {}
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;

  ~CudaEvent() override {
    if (is_pooled_) {
      context_.return_event(handle_);
    } else {
      const Scope scope(context_);
      cudaEventDestroy(handle_);
    }
  }

  /// A failed context runs nothing more, so any error counts as done.
  [[nodiscard]] bool done() const override {
    const Scope scope(context_);
    return cudaEventQuery(handle_) != cudaErrorNotReady;
  }

  void keep_out_of_pool() { is_pooled_ = false; }
  [[nodiscard]] cudaEvent_t handle() const { return handle_; }

 private:
  CudaContext& context_;
  bool is_pooled_;
  cudaEvent_t handle_;
};

class CudaStreamDriver final : public StreamDriver {
 public:
  explicit CudaStreamDriver(CudaContext& context) : context_(context) {}

  StreamState inspect(Stream stream) noexcept override {
    using Mode = StreamState::Mode;
    if (Reaper::instance().has_stopped() || context_.is_foreign_default(stream.handle())) {
      return {Mode::unusable};
    }
    const CudaContext::Current current(context_);
    CUstreamCaptureStatus status{};
    unsigned long long id = 0;
    if (api_.is_capturing(stream.handle(), &status) != CUDA_SUCCESS) return {Mode::unusable};
    if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED) return {Mode::failed_capture};
    if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) {
      cudaStreamCaptureStatus again{};
      if (cudaStreamGetCaptureInfo(stream.handle(), &again, &id) == cudaSuccess) {
        return {Mode::capturing, id};
      }
      cudaGetLastError();
    } else if (status == CU_STREAM_CAPTURE_STATUS_NONE &&
               api_.stream_id(stream.handle(), &id) == CUDA_SUCCESS &&
               (id == known_stream_.load(std::memory_order_relaxed) ||
                context_.runs(stream.handle()))) {
      known_stream_.store(id, std::memory_order_relaxed);
      return {Mode::eager, id};
    }
    return {Mode::unusable};
  }

  EventPointer record(Stream stream, StreamState state) override {
    const CudaContext::Current current(context_);
    auto event = std::make_shared<CudaEvent>(context_, state.mode == StreamState::Mode::capturing);
    check_cuda(api_.record_event(event->handle(), stream.handle()), "recording an event");
    CUstreamCaptureStatus status{};
    if (state.mode == StreamState::Mode::eager &&
        (api_.is_capturing(stream.handle(), &status) != CUDA_SUCCESS ||
         status != CU_STREAM_CAPTURE_STATUS_NONE)) {
      event->keep_out_of_pool();
      fail(ErrorCode::invalid_state, "another thread began to capture the stream during this call");
    }
    return event;
  }

  void wait(Stream stream, const Event& event) override {
    const Scope scope(context_);
    check_cuda(cudaStreamWaitEvent(stream.handle(), dynamic_cast<const CudaEvent&>(event).handle()),
               "ordering two streams");
  }

  std::optional<int> green_multiprocessors(Stream stream) override {
    return green_multiprocessors_of(stream.handle());
  }

  std::unique_ptr<ReplayOrder> order_replays(const EventPointer& earlier) override {
    return cuda_replay_order(
        context_, earlier ? dynamic_cast<const CudaEvent&>(*earlier).handle() : nullptr, earlier);
  }

  void synchronize(Stream stream) override {
    const Scope scope(context_);
    check_cuda(cudaStreamSynchronize(stream.handle()), "waiting for the stream");
  }

  void keep_until(std::vector<EventPointer> events, std::shared_ptr<void> owner) override {
    Reaper::instance().keep_until(std::move(events), std::move(owner));
  }

  void keep_for_graph(Stream stream, std::shared_ptr<void> owner) override {
    const Scope scope(context_);
    const SignalsBlocked blocked;  // The first user object starts a thread of the driver's.
    using Owner = std::shared_ptr<void>;
    const cudaHostFn_t hand_over = [](void* pointer) {
      const std::unique_ptr<Owner> held(static_cast<Owner*>(pointer));
      Reaper::instance().keep_until({}, std::move(*held));
    };
    auto* held = new Owner(std::move(owner));
    cudaUserObject_t object = nullptr;
    cudaStreamCaptureStatus status{};
    cudaGraph_t graph = nullptr;
    cudaError_t result = cudaStreamGetCaptureInfo(stream.handle(), &status, nullptr, &graph);
    if (result == cudaSuccess) {
      result = cudaUserObjectCreate(&object, held, hand_over, 1, cudaUserObjectNoDestructorSync);
    }
    if (result != cudaSuccess) {
      hand_over(held);
    } else {
      result = cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove);
      if (result != cudaSuccess) cudaUserObjectRelease(object);
    }
    check_cuda(result, "tying memory to a graph");
  }

 private:
  CudaContext& context_;
  const CudaApi& api_ = cuda_api();
  std::atomic<std::uint64_t> known_stream_ = ~std::uint64_t{0};  ///< The last that was this GPU's.
};

}  // namespace

std::shared_ptr<StreamDriver> cuda_stream_driver(CudaContext& context) {
  return std::make_shared<CudaStreamDriver>(context);
}

}  // namespace ub::detail
