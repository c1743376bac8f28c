// The part of gpu.hpp that needs the driver's API.

#include <bit>

#include "device/cuda/api.hpp"
#include "support/gpu.hpp"

#define DRIVER(function, ...) \
  detail::check_cuda(UB_REQUIRE(detail::cuda_library(), function)(__VA_ARGS__), #function)

namespace ub::test::gpu {

bool has_green_contexts() { return CUDA_VERSION >= 12050; }

Context make_green_context([[maybe_unused]] unsigned multiprocessors) {
  CUcontext context = nullptr;
#if CUDA_VERSION >= 12050
  CUdevResource whole{};
  CUdevResource part{};
  CUdevResourceDesc description = nullptr;
  CUgreenCtx green = nullptr;
  unsigned parts = 1;
  DRIVER(cuDeviceGetDevResource, selected(), &whole, CU_DEV_RESOURCE_TYPE_SM);
  DRIVER(cuDevSmResourceSplitByCount, &part, &parts, &whole, nullptr, 0, multiprocessors);
  DRIVER(cuDevResourceGenerateDesc, &description, &part, 1);
  DRIVER(cuGreenCtxCreate, &green, description, selected(), CU_GREEN_CTX_DEFAULT_STREAM);
  DRIVER(cuCtxFromGreenCtx, &context, green);
#endif
  return std::bit_cast<Context>(context);
}

void make_current(Context context) { DRIVER(cuCtxSetCurrent, std::bit_cast<CUcontext>(context)); }

Context current_context() {
  CUcontext context = nullptr;
  DRIVER(cuCtxGetCurrent, &context);
  return std::bit_cast<Context>(context);
}

}  // namespace ub::test::gpu
