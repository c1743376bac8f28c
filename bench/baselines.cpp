#include <userbuffers/region.hpp>

#include "base/fail.hpp"
#include "config.hpp"
#include "implementation.hpp"

#if UB_WITH_CUDA
#include "cuda_check.hpp"
#include "norm_kernel.hpp"
#endif

namespace ub::bench {
namespace {

void choose_before_call(Baselines& baselines, Platform& platform, const Flags& flags) {
  if (flags.before == Before::kernel) {
    baselines.before_call = [&platform](const Workload&) { platform.small_kernel(); };
  } else if (flags.before == Before::gemm) {
#if UB_WITH_CUBLAS
    put_gemm_before_calls(baselines, platform, flags);
#else
    detail::fail(ErrorCode::unsupported, "--gemm-between: this build found no cublas_v2.h");
#endif
  }
}

void add_routing(Buffers& buffers, const Communicator& comm, Platform& platform,
                 const Flags& flags) {
  const ExpertLayout largest{flags.most_rows(), flags.moe.experts, flags.moe.top_k};
  buffers.owners.push_back(platform.allocate(comm.routing_bytes(largest)));
  buffers.routing = static_cast<std::byte*>(buffers.owners.back().get());
}

void add_copy(Baselines& baselines, Platform& platform, const Flags& flags) {
  baselines.implementations.push_back(
      {.name = "copy",
       .role = Implementation::Role::floor,
       .buffers = allocate_buffers(flags, ordinary_memory(platform)),
       .enqueue =
           [&platform](const Buffers& buffers, const Workload& work) {
             platform.copy(buffers.output, buffers.input, work.copy_bytes());
           },
       .works_in_place = false});
  baselines.notes.push_back(fmt::format("copy: every rank copies {}, within its own memory",
                                        has_parts(flags.operation) && !is_pairwise(flags.operation)
                                            ? "the mean of its input's and its output's size"
                                            : "the message once"));
}

#if UB_WITH_CUDA
void follow_with_norm(Implementation& implementation, Stream stream) {
  implementation.enqueue = [all_reduce = implementation.enqueue, stream](const Buffers& buffers,
                                                                         const Workload& work) {
    all_reduce(buffers, work);
    RmsNormArguments arguments = norm_arguments(buffers, work);
    arguments.input = buffers.output;
    check(launch_norm(arguments, stream.handle()), "the norm kernel");
  };
  implementation.supports = [can_reduce = implementation.supports](const Workload& work) {
    return can_reduce(work) && norm_takes_rows_of(size_in_bytes(work.type, work.norm.hidden));
  };
}

void add_unfused(Baselines& baselines, Communicator& comm, Stream stream) {
  baselines.implementations.push_back(
      {"unfused", Implementation::Role::unfused, baselines.implementations[0].buffers,
       [&comm, stream](const Buffers& buffers, const Workload& work) {
         comm.all_reduce(buffers.input, buffers.output, work.count, work.type, stream);
       }});
  for (Implementation& implementation : baselines.implementations) {
    if (implementation.fuses_norm) continue;
    if (implementation.role == Implementation::Role::peer) implementation.name += "+norm";
    follow_with_norm(implementation, stream);
  }
  baselines.notes.emplace_back(
      "norm: one kernel with a whole residual, for rows of up to 64 KiB in multiples of 16 bytes");
  baselines.notes.emplace_back("unfused: our own all-reduce, and then that kernel");
}
#endif

}  // namespace

Buffers allocate_in_heap(UserBuffersManager& manager, Stream stream, const Flags& flags) {
  std::size_t total = 0;
  allocate_buffers(flags, [&](std::size_t bytes) {
    total += bytes + 256;
    return nullptr;
  });
  manager.reserve(total);
  return allocate_buffers(flags, [&](std::size_t bytes) {
    const auto region = std::make_shared<Region>(manager.allocate(bytes, stream));
    return std::shared_ptr<void>(region, region->data());
  });
}

Baselines make_baselines(UserBuffersManager& manager, Communicator& comm, Platform& platform,
                         const Flags& flags) {
  const Stream stream = platform.stream();
  Baselines baselines;
  Buffers buffers = [&] {
    if (flags.memory == Memory::heap) return allocate_in_heap(manager, stream, flags);
    if (flags.memory == Memory::ordinary) return allocate_buffers(flags, ordinary_memory(platform));
    return allocate_registered(baselines, manager, platform, flags);
  }();
  if (is_moe(flags.operation)) add_routing(buffers, comm, platform, flags);
  baselines.implementations.push_back(ours(comm, buffers, stream));
  choose_before_call(baselines, platform, flags);
  if (!flags.compare) return baselines;
  if (manager.backend() == Backend::cuda) {
    if (flags.concerns_engines()) add_engines(baselines, platform, flags);
#if UB_WITH_NCCL
    if (!flags.leaves_out("nccl")) add_nccl(baselines, platform, flags);
#else
    baselines.notes.emplace_back("nccl: not timed: this build found no nccl.h");
#endif
#if UB_WITH_CUDA
    if (flags.is_norm()) add_unfused(baselines, comm, stream);
#endif
  } else if (flags.is_norm()) {
    baselines.notes.emplace_back("no peer is timed: the host has no norm kernel to compare with");
  } else if (!flags.leaves_out("mpi")) {
    add_mpi(baselines, platform, flags);
  }
  if (flags.has_one_pair_of_buffers()) add_copy(baselines, platform, flags);
  return baselines;
}

}  // namespace ub::bench
