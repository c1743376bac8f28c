#include <array>
#include <bit>

#include "device/cuda/context.hpp"

namespace ub::detail {
namespace {

class OpenedMemory final : public Memory {
 public:
  OpenedMemory(CudaContext& context, const cudaIpcMemHandle_t& handle, std::size_t bytes)
      : context_(context) {
    const CudaContext::Scope scope(context_);
    void* address = nullptr;
    check_cuda(cudaIpcOpenMemHandle(&address, handle, cudaIpcMemLazyEnablePeerAccess),
               "mapping a peer's allocation");
    set_bytes(address, bytes);
  }
  OpenedMemory(const OpenedMemory&) = delete;
  OpenedMemory& operator=(const OpenedMemory&) = delete;

  ~OpenedMemory() override {
    const CudaContext::Scope scope(context_);
    cudaIpcCloseMemHandle(data());
  }

 private:
  CudaContext& context_;
};

/// For memory from cudaMalloc. Virtual memory is left out on purpose: its owner may put new memory
/// behind an address that a graph holds, and no replay could notice that.
class CudaIpcDriver final : public IpcDriver {
 public:
  explicit CudaIpcDriver(CudaContext& context) : context_(context) {}

  std::optional<Allocation> find_exportable(const void* pointer) override {
    int is_exportable = 0;
    int ordinal = -1;
    Allocation allocation{};
    std::array names{CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                     CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                     CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_BUFFER_ID};
    std::array<void*, 5> values{&is_exportable, &ordinal, static_cast<void*>(&allocation.start),
                                &allocation.size, &allocation.id};
    const CudaContext::Current current(context_);
    const CUresult result = cuda_api().pointer_attributes(names.size(), names.data(), values.data(),
                                                          reinterpret_cast<CUdeviceptr>(pointer));
    if (result != CUDA_SUCCESS || is_exportable == 0 || ordinal != context_.ordinal()) return {};
    return allocation;
  }

  Handle export_allocation(const Allocation& allocation) override {
    const CudaContext::Scope scope(context_);
    cudaIpcMemHandle_t handle{};
    check_cuda(cudaIpcGetMemHandle(&handle, allocation.start), "exporting an allocation");
    return std::bit_cast<Handle>(handle);
  }

  MemoryPointer import_allocation(const Handle& handle, std::size_t bytes) override {
    return std::make_shared<OpenedMemory>(context_, std::bit_cast<cudaIpcMemHandle_t>(handle),
                                          bytes);
  }

 private:
  CudaContext& context_;
};

}  // namespace

std::shared_ptr<IpcDriver> cuda_ipc_driver(CudaContext& context) {
  return std::make_shared<CudaIpcDriver>(context);
}

}  // namespace ub::detail
