#include <array>

#include "collectives/cuda_kernels.hpp"
#include "collectives/launcher.hpp"
#include "collectives/signature.hpp"
#include "device/cuda/context.hpp"

namespace ub::detail {
namespace {

class CudaLauncher final : public Launcher {
 public:
  CudaLauncher(int ordinal, int world_size) : context_(CudaContext::of(ordinal)) {
    const CudaContext::Scope scope(context_);
    cudaFuncAttributes attributes{};
    for (const Algorithm algorithm : {Algorithm::packet, Algorithm::two_shot}) {
      for (const DataType type : reducible_types) {
        for (const ReduceOp op : {ReduceOp::sum, ReduceOp::max}) {
          check_cuda(cudaFuncGetAttributes(&attributes,
                                           all_reduce_kernel(algorithm, type, op, world_size)),
                     "loading a kernel");
        }
      }
    }
    // Code for an older GPU does not wait for its predecessor, and older drivers cannot capture it.
    int driver_version = 0;
    check_cuda(cudaDriverGetVersion(&driver_version), "cudaDriverGetVersion");
    starts_early_ = attributes.ptxVersion >= 90 && driver_version >= 12030;
  }

  void all_reduce(const Call& call, Stream stream) override {
    cudaLaunchAttribute dependent_launch{};
    dependent_launch.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    dependent_launch.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config{};
    config.gridDim = call.plan.grid;
    config.blockDim = cuda_block_threads(call.plan.algorithm);
    config.stream = stream.handle();
    config.attrs = &dependent_launch;
    config.numAttrs = starts_early_ ? 1 : 0;
    std::array<void*, 1> arguments{const_cast<Call*>(&call)};
    const void* kernel = all_reduce_kernel(call.plan.algorithm, call.type, call.op, call.team.size);
    const CudaContext::Scope scope(context_);
    check_cuda(cudaLaunchKernelExC(&config, kernel, arguments.data()), "launching the all-reduce");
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
