#include <array>
#include <set>

#include "base/fail.hpp"
#include "collectives/list.hpp"
#include "communicator/launcher.hpp"
#include "device/cuda/context.hpp"
#include "device/cuda/words.hpp"

namespace ub::detail {
namespace {

/// A multiprocessor has to be idle to change how much of its cache is shared memory. So all kernels
/// ask for what the largest may need, or a waiting one could keep another out.
int shared_memory_percent(int ordinal) {
  int reserved = 0;
  int total = 0;
  check_cuda(cudaDeviceGetAttribute(&reserved, cudaDevAttrReservedSharedMemoryPerBlock, ordinal),
             "cudaDeviceGetAttribute");
  check_cuda(cudaDeviceGetAttribute(&total, cudaDevAttrMaxSharedMemoryPerMultiprocessor, ordinal),
             "cudaDeviceGetAttribute");
  const int needed = cuda_blocks_per_multiprocessor * (cuda_shared_bytes + reserved);
  if (needed > total) {
    fail(ErrorCode::unsupported,
         "GPU {} has {} bytes of shared memory in a multiprocessor, and the kernels need {}; sm_80 "
         "and later have that",
         ordinal, total, needed);
  }
  return divide_up(100 * needed, total);
}

/// Every variant of every kernel that a call on these nodes can take.
std::set<const void*> kernels_for(const Nodes& nodes) {
  std::set<const void*> functions;
  const auto ranks = static_cast<int>(nodes.near().size());
  const auto add = [&]<class K>(const Traits& traits, K /*kernel*/) {
    int forms = 1;
    if constexpr (requires { K::forms; }) forms = K::forms;
    for (const DataType type : traits.reduces() ? traits.reduced_types : float_types) {
      // All ops but the sum share their variants.
      for (const ReduceOp op : {ReduceOp::sum, ReduceOp::max}) {
        for (const bool is_aligned : {false, true}) {
          for (int form = 0; form < forms; ++form) {
            const KernelKey key = key_of(traits, type, op, ranks, is_aligned, form);
            functions.insert(Compiled<K>::find_for_cuda(key).function);
          }
        }
      }
    }
  };
  Collectives::for_each([&]<class C>(C /*collective*/) {
    if constexpr (requires { typename C::LocalKernels; })
      C::LocalKernels::for_each([&](auto kernel) { add(C::traits, kernel); });
    if constexpr (ByFifos<C>) {
      add(C::traits, typename C::Kernel{});
    } else if (nodes.are_several()) {
      add(C::traits, typename C::KernelAcrossNodes{});
    } else {
      C::Algorithms::for_each(
          [&]<class A>(A /*algorithm*/) { add(C::traits, typename A::Kernel{}); });
    }
  });
  return functions;
}

class CudaLauncher final : public Launcher {
 public:
  CudaLauncher(int ordinal, const Nodes& nodes) : context_(CudaContext::of(ordinal)) {
    const CudaContext::Scope scope(context_);
    const int percent = shared_memory_percent(ordinal);
    cudaFuncAttributes attributes{};
    for (const void* function : kernels_for(nodes)) {
      check_cuda(cudaFuncGetAttributes(&attributes, function), "loading a kernel");
      if (attributes.preferredShmemCarveout == percent) continue;
      check_cuda(
          cudaFuncSetAttribute(function, cudaFuncAttributePreferredSharedMemoryCarveout, percent),
          "cudaFuncSetAttribute");
    }
    // Code for an older GPU does not wait for its predecessor, and older drivers cannot capture it.
    // Across nodes, a microsecond is not worth loads that bypass the cache.
    int driver_version = 0;
    check_cuda(cudaDriverGetVersion(&driver_version), "cudaDriverGetVersion");
    starts_early_ = attributes.ptxVersion >= 90 && driver_version >= 12030 && !nodes.are_several();
  }

  void launch(const Call& call, const Launch& launch, Port* /*port*/, Stream stream) override {
    const CudaKernel kernel = launch.kernel.find_for_cuda(launch.key);
    cudaLaunchAttribute dependent_launch{};
    dependent_launch.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    dependent_launch.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config{};
    config.gridDim = call.plan.grid;
    config.blockDim = kernel.threads;
    config.stream = stream.handle();
    config.attrs = &dependent_launch;
    config.numAttrs = starts_early_ ? 1 : 0;
    // A Call is the start of the parameters that derive from it.
    std::array<const void*, 2> arguments{&call, launch.internode ? &*launch.internode : nullptr};
    const CudaContext::Scope scope(context_);
    check_cuda(cudaLaunchKernelExC(&config, kernel.function, const_cast<void**>(arguments.data())),
               "launching a collective");
  }

  void add(Word* word, Word value, Stream stream) override {
    const CudaContext::Scope scope(context_);
    check_cuda(launch_word_addition(word, value, stream.handle()), "launching a kernel");
  }

  void store(void* to, std::span<const std::byte> words, Stream stream) override {
    const CudaContext::Scope scope(context_);
    check_cuda(launch_word_stores(static_cast<Word*>(to), words.data(), words.size() / sizeof(Word),
                                  stream.handle()),
               "launching a kernel");
  }

 private:
  CudaContext& context_;
  bool starts_early_ = false;
};

}  // namespace

std::unique_ptr<Launcher> cuda_launcher(int ordinal, const Nodes& nodes) {
  return std::make_unique<CudaLauncher>(ordinal, nodes);
}

}  // namespace ub::detail
