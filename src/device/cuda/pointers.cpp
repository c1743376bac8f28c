#include "device/pointers.hpp"

#include <array>

#include "base/fail.hpp"
#include "device/cuda/api.hpp"

namespace ub::detail {

std::optional<int> gpu_holding(const void* pointer) {
  if (!cuda_library()) return std::nullopt;
  unsigned type = 0;
  int ordinal = 0;
  std::array names{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  std::array<void*, 2> values{&type, &ordinal};
  static auto* const get = UB_REQUIRE(cuda_library(), cuPointerGetAttributes);
  const CUresult result =
      get(names.size(), names.data(), values.data(), reinterpret_cast<CUdeviceptr>(pointer));
  // These say that CUDA has not started in this process, or cannot.
  if (result == CUDA_ERROR_NOT_INITIALIZED || result == CUDA_ERROR_NO_DEVICE ||
      result == CUDA_ERROR_STUB_LIBRARY) {
    return std::nullopt;
  }
  check_cuda(result, "cuPointerGetAttributes");
  return type == CU_MEMORYTYPE_DEVICE ? std::optional(ordinal) : std::nullopt;
}

void wait_for_any(Stream stream) {
  if (!cuda_library()) return;
  CUcontext context = nullptr;
  if (UB_REQUIRE(cuda_library(), cuCtxGetCurrent)(&context) != CUDA_SUCCESS) return;
  // Without a context, the default streams name nothing.
  const bool is_default = stream.handle() == nullptr || stream.handle() == CU_STREAM_LEGACY ||
                          stream.handle() == CU_STREAM_PER_THREAD;
  if (context == nullptr && is_default) return;
  CUstreamCaptureStatus status{};
  check_cuda(cuda_api().is_capturing(stream.handle(), &status), "asking about the stream");
  if (status != CU_STREAM_CAPTURE_STATUS_NONE) {
    fail(ErrorCode::invalid_argument, "a stream that is being captured cannot be waited for");
  }
  check_cuda(UB_REQUIRE(cuda_library(), cuStreamSynchronize)(stream.handle()),
             "waiting for the stream");
}

}  // namespace ub::detail
