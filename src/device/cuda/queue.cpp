#include "base/quantities.hpp"
#include "device/cuda/context.hpp"

namespace ub::detail {
namespace {

using Scope = CudaContext::Scope;

class CudaQueueDriver final : public QueueDriver {
 public:
  explicit CudaQueueDriver(CudaContext& context) : context_(context) {}

  void* allocate(std::size_t bytes, Stream stream) override {
    const Scope scope(context_);
    void* data = nullptr;
    const cudaError_t result = cudaMallocAsync(&data, bytes, stream.handle());
    if (result != cudaSuccess) check_cuda(result, "allocating " + format_size(bytes));
    return data;
  }

  void free(void* data, Stream stream) override {
    const Scope scope(context_);
    check_cuda(cudaFreeAsync(data, stream.handle()), "freeing device memory");
  }

  void fill(void* data, int value, std::size_t bytes, Stream stream) override {
    const Scope scope(context_);
    check_cuda(cudaMemsetAsync(data, value, bytes, stream.handle()), "filling memory");
  }

  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    const Scope scope(context_);
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream.handle()), "copying");
  }

 private:
  CudaContext& context_;
};

}  // namespace

std::shared_ptr<QueueDriver> cuda_queue_driver(CudaContext& context) {
  return std::make_shared<CudaQueueDriver>(context);
}

}  // namespace ub::detail
