#include <cuda_runtime_api.h>

#include <cstdint>
#include <type_traits>

#include "copy_kernel.hpp"
#include "cuda_check.hpp"
#include "platform.hpp"

namespace ub::bench {
namespace {

template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

class CudaPlatform final : public Platform {
 public:
  explicit CudaPlatform(int device) : device_(device) {
    check(cudaSetDevice(device));
    // Never destroyed: it has to outlive every region.
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    cudaMemPool_t pool = nullptr;
    std::uint64_t everything = UINT64_MAX;
    check(cudaDeviceGetDefaultMemPool(&pool, device));
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &everything));
  }

  [[nodiscard]] Stream stream() const override { return stream_; }

  [[nodiscard]] detail::Equipment equipment() const override {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device_));
    std::string uuid;
    for (const char byte : properties.uuid.bytes) {
      uuid += fmt::format("{:02x}", static_cast<unsigned char>(byte));
    }
    return {properties.name, uuid, std::nullopt};
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    void* data = nullptr;
    check(cudaMalloc(&data, bytes));
    return {data, cudaFree};
  }

  void* allocate_pooled(std::size_t bytes) override {
    void* data = nullptr;
    check(cudaMallocAsync(&data, bytes, stream_));
    return data;
  }
  void free_pooled(void* data) override { check(cudaFreeAsync(data, stream_)); }

  void upload(void* to, std::span<const std::byte> from) override {
    transfer(to, from.data(), from.size());
  }
  void download(std::span<std::byte> to, const void* from) override {
    transfer(to.data(), from, to.size());
  }
  void poison(void* data, std::size_t bytes) override {
    check(cudaMemsetAsync(data, 0x7f, bytes, stream_));
  }
  void copy(void* to, const void* from, std::size_t bytes) override {
    check(launch_copy(to, from, bytes, stream_));
  }
  void small_kernel() override { check(launch_small_kernel(stream_)); }

  Work capture(const Work& work) override {
    return [this, graph = graph_of(work)] { check(cudaGraphLaunch(graph.get(), stream_)); };
  }
  std::size_t used_device_bytes() override {
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total));
    return total - free;
  }

  std::vector<double> time(const Work& batch, int samples, bool as_graph, const Work& line_up,
                           const Work& on_progress) override {
    const Work run = as_graph ? capture(batch) : batch;
    std::vector<Owned<cudaEvent_t>> marks;
    for (int i = 0; i <= samples; ++i) {
      cudaEvent_t event = nullptr;
      check(cudaEventCreate(&event));
      marks.emplace_back(event, cudaEventDestroy);
    }
    check(cudaStreamSynchronize(stream_));
    line_up();
    check(cudaEventRecord(marks[0].get(), stream_));
    for (int i = 1; i <= samples; ++i) {
      run();
      check(cudaEventRecord(marks[i].get(), stream_));
      on_progress();
    }
    for (const Owned<cudaEvent_t>& mark : marks) {
      check(cudaEventSynchronize(mark.get()));
      on_progress();
    }

    std::vector<double> times(samples);
    for (int i = 0; i < samples; ++i) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, marks[i].get(), marks[i + 1].get()));
      times[i] = milliseconds * 1000.0;
    }
    return times;
  }

  void drain() noexcept override { cudaStreamSynchronize(stream_); }

 private:
  void transfer(void* to, const void* from, std::size_t bytes) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_));
    check(cudaStreamSynchronize(stream_));
  }

  Owned<cudaGraphExec_t> graph_of(const Work& batch) {
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal));
    batch();
    cudaGraph_t graph = nullptr;
    check(cudaStreamEndCapture(stream_, &graph));
    const Owned<cudaGraph_t> owner(graph, cudaGraphDestroy);
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph, 0));
    check(cudaGraphUpload(executable, stream_));
    return {executable, cudaGraphExecDestroy};
  }

  int device_;
  cudaStream_t stream_ = nullptr;
};

}  // namespace

std::unique_ptr<Platform> cuda_platform(int device) {
  return std::make_unique<CudaPlatform>(device);
}

}  // namespace ub::bench
