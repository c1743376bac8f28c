#include "device/cuda/context.hpp"

#include <sys/mman.h>

#include <map>

#include "base/fail.hpp"
#include "base/thread.hpp"
#include "device/cuda/pinning.hpp"
#include "device/cuda/reaper.hpp"
#include "device/cuda/words.hpp"

namespace ub::detail {
namespace {

/// A reset keeps a primary context's handle, and changes this.
std::optional<unsigned long long> id_of(CUcontext context) {
  unsigned long long id = 0;
  return cuda_api().context_id(context, &id) == CUDA_SUCCESS ? std::optional(id) : std::nullopt;
}

/// The pages are the library's own and not CUDA's, so a thread that still watches them outlives a
/// reset of the GPU. They are shared, or a fork could leave this process with a copy of them.
void* pin_new_memory(std::size_t bytes) {
  void* memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fail_with_errno("allocating host memory to pin");
  ::madvise(memory, bytes, MADV_DONTFORK);
  const cudaError_t result = cudaHostRegister(memory, bytes, cudaHostRegisterMapped);
  if (result != cudaSuccess) ::munmap(memory, bytes);
  check_cuda(result, "pinning host memory");
  return memory;
}

}  // namespace

CudaContext::Current::Current(const CudaContext& context) noexcept {
  CUcontext current = nullptr;
  cuda_api().current_context(&current);
  pushed_ =
      current != context.context_ && cuda_api().push_context(context.context_) == CUDA_SUCCESS;
}

CudaContext::Current::~Current() {
  CUcontext popped = nullptr;
  if (pushed_) cuda_api().pop_context(&popped);
}

CudaContext& CudaContext::of(int ordinal) {
  static std::mutex mutex;
  static auto& contexts = *new std::map<int, CudaContext*>;
  const std::scoped_lock lock(mutex);
  CudaContext*& context = contexts[ordinal];
  if (context == nullptr) context = new CudaContext(ordinal);
  if (id_of(context->context_) != context->id_) {
    fail(ErrorCode::unsupported,
         "GPU {} has been reset since this process last used the library on it", ordinal);
  }
  return *context;
}

CudaContext::CudaContext(int ordinal) : ordinal_(ordinal) {
  plug_standard_descriptors();
  const SignalsBlocked blocked;  // A context has threads.
  check_cuda(cuda_api().get_device(&device_, ordinal), "cuDeviceGet");
  if (attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) == 0 ||
      attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) == 0) {
    fail(ErrorCode::unsupported, "GPU {} cannot share virtual memory by descriptor", ordinal);
  }
  if (attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) == 0)
    fail(ErrorCode::unsupported, "GPU {} cannot reach pinned memory at its host address", ordinal);
  check_cuda(cuda_api().retain_context(&context_, device_),
             fmt::format("making a context on GPU {}", ordinal));
  id_ = id_of(context_);
  const Scope scope(*this);
  if (const cudaError_t loaded = load_word_kernels(); loaded != cudaSuccess) {
    cudaGetLastError();
    fail(ErrorCode::unsupported,
         "this build's kernels do not load on GPU {} ({}); build with -Dgpu_architectures={}{}",
         ordinal, cudaGetErrorString(loaded),
         attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
         attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
  }
  check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "making a stream");
  Reaper::instance();
}

int CudaContext::attribute(CUdevice_attribute attribute) const {
  int value = 0;
  check_cuda(cuda_api().get_attribute(&value, attribute, device_), "cuDeviceGetAttribute");
  return value;
}

bool CudaContext::is_foreign_default(cudaStream_t stream) const noexcept {
  if (!is_default_stream(stream)) return false;
  CUcontext current = nullptr;
  cuda_api().current_context(&current);
  CUdevice device = -1;
  return current != nullptr && current != context_ &&
         cuda_api().current_device(&device) == CUDA_SUCCESS && device == device_;
}

bool CudaContext::runs(cudaStream_t stream) const noexcept {
  CUcontext owner = nullptr;
  if (cuda_api().stream_context(stream, &owner) != CUDA_SUCCESS) return false;
  if (owner == context_) return true;
  // A green context is another one on the same GPU.
  CUdevice device = -1;
  if (cuda_api().push_context(owner) != CUDA_SUCCESS) return false;
  cuda_api().current_device(&device);
  cuda_api().pop_context(&owner);
  return device == device_;
}

cudaEvent_t make_event() {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
  return event;
}

cudaEvent_t CudaContext::take_event() {
  if (const std::scoped_lock lock(mutex_); !events_.empty()) {
    cudaEvent_t event = events_.back();
    events_.pop_back();
    return event;
  }
  return make_event();
}

void CudaContext::return_event(cudaEvent_t event) {
  const std::scoped_lock lock(mutex_);
  events_.push_back(event);
}

class CudaContext::Pinned final : public Memory {
 public:
  Pinned(CudaContext& context, std::byte* data, std::size_t bytes) : context_(context) {
    set_bytes(data, bytes);
  }
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;
  ~Pinned() override {
    const std::scoped_lock lock(context_.mutex_);
    context_.pinned_[size()].push_back(data());
  }

 private:
  CudaContext& context_;
};

MemoryPointer CudaContext::take_pinned(std::size_t bytes, std::size_t batch) {
  std::unique_lock lock(mutex_);
  std::vector<std::byte*>& spare = pinned_[bytes];
  if (spare.empty()) {
    lock.unlock();  // A thread that gives memory back must not wait for CUDA.
    const Scope scope(*this);
    void* pinned = pin_new_memory(batch * bytes);
    lock.lock();
    for (std::size_t i = 0; i < batch; ++i) {
      spare.push_back(static_cast<std::byte*>(pinned) + i * bytes);
    }
  }
  auto memory = std::make_shared<Pinned>(*this, spare.back(), bytes);
  spare.pop_back();
  return memory;
}

Driver cuda_driver(int ordinal) {
  CudaContext& context = CudaContext::of(ordinal);
  return {cuda_memory_driver(context), cuda_stream_driver(context),
          cuda_queue_driver(context),  ordinal,
          cuda_ipc_driver(context),    numa_node_of(ordinal),
          cuda_backing_driver(context)};
}

}  // namespace ub::detail
