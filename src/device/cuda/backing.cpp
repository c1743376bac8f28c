#include "base/arithmetic.hpp"
#include "device/cuda/pinning.hpp"
#include "device/cuda/reaper.hpp"
#include "device/cuda/virtual_memory.hpp"

namespace ub::detail {
namespace {

class CudaBackingDriver final : public BackingDriver {
 public:
  explicit CudaBackingDriver(CudaContext& context) : context_(context) {}

  MemoryPointer reserve(std::size_t bytes) override {
    auto memory = std::make_shared<VirtualMemory>(context_, round_up(bytes, page_bytes(context_)));
    memory->map(stub());
    return reaped(std::move(memory));
  }

  void vacate(Memory& memory, Vacancy vacancy) override {
    auto& range = dynamic_cast<VirtualMemory&>(memory);
    if (vacancy == Vacancy::is_unmapped) return range.unmap();
    range.map(stub());
  }

  void commit(Memory& memory) override {
    dynamic_cast<VirtualMemory&>(memory).map(Backing::create(context_, memory.size()));
  }

  void import_into(Memory& memory, const FileDescriptor& descriptor) override {
    dynamic_cast<VirtualMemory&>(memory).map(Backing::import(context_, descriptor, memory.size()));
  }

  void while_unpinned(const Memory& memory, const std::function<void()>& change) override {
    const CudaContext::Scope scope(context_);
    unpin(memory);
    try {
      change();
    } catch (...) {
      pin(memory);
      throw;
    }
    pin(memory);
  }

  void copy(void* to, const void* from, std::size_t bytes) override {
    const CudaContext::Scope scope(context_);
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, context_.stream()), "copying");
    check_cuda(cudaStreamSynchronize(context_.stream()), "copying");
  }

  void await_device() override {
    const CudaContext::Scope scope(context_);
    check_cuda(cudaDeviceSynchronize(), "waiting for the GPU");
    Reaper::instance().catch_up();
  }

 private:
  /// One page, for as long as any range has it.
  std::shared_ptr<Backing> stub() {
    std::shared_ptr<Backing> page = stub_.lock();
    if (!page) stub_ = page = Backing::create(context_, page_bytes(context_));
    return page;
  }

  CudaContext& context_;
  std::weak_ptr<Backing> stub_;
};

}  // namespace

std::shared_ptr<BackingDriver> cuda_backing_driver(CudaContext& context) {
  return std::make_shared<CudaBackingDriver>(context);
}

}  // namespace ub::detail
