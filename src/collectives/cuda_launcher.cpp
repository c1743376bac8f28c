#include <array>

#include "base/fail.hpp"
#include "collectives/cuda_kernels.hpp"
#include "collectives/launcher.hpp"
#include "collectives/shapes.hpp"
#include "device/cuda/context.hpp"

namespace ub::detail {
namespace {

CudaKernel kernel_for(const Call& call) {
  const Algorithm algorithm = call.plan.algorithm;
  switch (call.operation) {
    case Operation::all_reduce:
    case Operation::reduce_scatter:
      return reduce_kernel(algorithm, call.type, call.op, call.team.size);
    case Operation::all_reduce_rms_norm:
      return norm_kernel(algorithm, call.type, call.team.size, call.epilogue.is_aligned);
    default:
      return gather_kernel(algorithm, call.team.size);
  }
}

/// A multiprocessor has to be idle to change how much of its cache is shared memory. So all kernels
/// ask for what the largest needs, or a waiting one could keep another out.
int shared_memory_percent(int ordinal, int world_size) {
  cudaFuncAttributes largest{};
  int reserved = 0;
  int total = 0;
  check_cuda(
      cudaFuncGetAttributes(
          &largest, norm_kernel(Algorithm::two_shot, DataType::bf16, world_size, true).function),
      "loading a kernel");
  check_cuda(cudaDeviceGetAttribute(&reserved, cudaDevAttrReservedSharedMemoryPerBlock, ordinal),
             "cudaDeviceGetAttribute");
  check_cuda(cudaDeviceGetAttribute(&total, cudaDevAttrMaxSharedMemoryPerMultiprocessor, ordinal),
             "cudaDeviceGetAttribute");
  const int needed =
      cuda_blocks_per_multiprocessor * (static_cast<int>(largest.sharedSizeBytes) + reserved);
  if (needed > total) {
    fail(ErrorCode::unsupported,
         "GPU {} has {} bytes of shared memory in a multiprocessor, and the kernels need {}; sm_80 "
         "and later have that",
         ordinal, total, needed);
  }
  return divide_up(100 * needed, total);
}

class CudaLauncher final : public Launcher {
 public:
  CudaLauncher(int ordinal, int world_size) : context_(CudaContext::of(ordinal)) {
    const CudaContext::Scope scope(context_);
    const int percent = shared_memory_percent(ordinal, world_size);
    cudaFuncAttributes attributes{};
    const auto load = [&](CudaKernel kernel) {
      check_cuda(cudaFuncGetAttributes(&attributes, kernel.function), "loading a kernel");
      if (attributes.preferredShmemCarveout == percent) return;
      check_cuda(cudaFuncSetAttribute(kernel.function,
                                      cudaFuncAttributePreferredSharedMemoryCarveout, percent),
                 "cudaFuncSetAttribute");
    };
    for (const Algorithm algorithm : {Algorithm::packet, Algorithm::two_shot}) {
      load(gather_kernel(algorithm, world_size));
      for (const DataType type : normed_types) {
        load(norm_kernel(algorithm, type, world_size, true));
        load(norm_kernel(algorithm, type, world_size, false));
      }
      for (const DataType type : reducible_types) {
        load(reduce_kernel(algorithm, type, ReduceOp::sum, world_size));
        load(reduce_kernel(algorithm, type, ReduceOp::max, world_size));
      }
    }
    // Code for an older GPU does not wait for its predecessor, and older drivers cannot capture it.
    int driver_version = 0;
    check_cuda(cudaDriverGetVersion(&driver_version), "cudaDriverGetVersion");
    starts_early_ = attributes.ptxVersion >= 90 && driver_version >= 12030;
  }

  void launch(const Call& call, Stream stream) override {
    const CudaKernel kernel = kernel_for(call);
    cudaLaunchAttribute dependent_launch{};
    dependent_launch.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    dependent_launch.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config{};
    config.gridDim = call.plan.grid;
    config.blockDim = kernel.threads;
    config.stream = stream.handle();
    config.attrs = &dependent_launch;
    config.numAttrs = starts_early_ ? 1 : 0;
    std::array<void*, 1> arguments{const_cast<Call*>(&call)};
    const CudaContext::Scope scope(context_);
    check_cuda(cudaLaunchKernelExC(&config, kernel.function, arguments.data()),
               "launching a collective");
  }

 private:
  CudaContext& context_;
  bool starts_early_ = false;
};

}  // namespace

std::unique_ptr<Launcher> cuda_launcher(int ordinal, int world_size) {
  return std::make_unique<CudaLauncher>(ordinal, world_size);
}

}  // namespace ub::detail
