config = configuration_data()
config.set_quoted('UB_VERSION', meson.project_version())
config.set_quoted('UB_BUILD', '@0@ @1@, @2@'.format(
  cpp.get_id(), cpp.version(), get_option('buildtype')))
config.set_quoted('UB_CUDA_BUILD', 'nvcc @0@, for sm_@1@'.format(
  cuda_version, ', sm_'.join(cuda_architectures)))
config.set10('UB_WITH_CUDA', with_cuda)
config.set10('UB_WITH_NCCL', with_nccl)
config.set10('UB_WITH_UCX', ucx.found())
config.set10('UB_WITH_CUFILE', with_cufile)
with_nvtx = with_cuda and cpp.has_header('nvtx3/nvToolsExt.h', dependencies: cuda_runtime)
config.set10('UB_WITH_NVTX', with_nvtx)
config.set10('UB_WITH_MPI', mpi.found())
configure_file(output: 'config.hpp', configuration: config)

private_headers = declare_dependency(
  include_directories: [public_headers, include_directories('.')],
  dependencies: [
    fmt,
    system_libraries,
    cuda_runtime,
    with_cufile ? cufile_headers : [],
    with_nccl ? nccl_headers : [],
    ucx.partial_dependency(compile_args: true, includes: true),
  ],
)
# The benchmarks, the Python package and ub-run link these, and otherwise only what users link.
shared_helpers = static_library(
  'userbuffers_helpers',
  'base/dynamic_library.cpp',
  'base/fmt_instance.cpp',
  'base/fork.cpp',
  'base/identity.cpp',
  'base/quantities.cpp',
  'base/settings.cpp',
  'bootstrap/group.cpp',
  'bootstrap/job_heading.cpp',
  'bootstrap/nodes.cpp',
  'bootstrap/run_together.cpp',
  'collectives/all_to_all/all_to_all.cpp',
  'collectives/buffers.cpp',
  'collectives/call_builder.cpp',
  'collectives/internode_plan.cpp',
  'collectives/list.cpp',
  'collectives/moe/moe.cpp',
  'collectives/plain.cpp',
  'collectives/planner.cpp',
  'collectives/rms_norm/all_reduce_rms_norm.cpp',
  'collectives/rms_norm/checks.cpp',
  'collectives/rms_norm/plan.cpp',
  'collectives/signature.cpp',
  'collectives/tuning_table.cpp',
  'communicator/choice.cpp',
  dependencies: private_headers,
  gnu_symbol_visibility: 'inlineshidden',
  pic: true,
)

# Each is compiled for the host and for CUDA. They are apart so that they compile side by side.
node_kernels = files(
  'collectives/all_to_all/all_to_all_kernels.cpp',
  'collectives/gather/gather_kernels.cpp',
  'collectives/moe/moe_kernels.cpp',
  'collectives/reduce/reduce_packet_kernels.cpp',
  'collectives/reduce/reduce_two_shot_kernels.cpp',
  'collectives/rms_norm/local_norm_kernels.cpp',
  'collectives/rms_norm/norm_kernels.cpp',
  'collectives/rms_norm/norm_one_shot_kernels.cpp',
  'collectives/rms_norm/norm_residual_kernels.cpp',
)
other_kernels = files(
  'collectives/internode_kernels.cpp',
  'collectives/moe/moe_internode_kernels.cpp',
  'collectives/point_to_point/send_recv_kernels.cpp',
  'collectives/rms_norm/further_kernels.cpp',
  'collectives/rms_norm/norm_internode_kernels.cpp',
)
# Some tests compile these again, in other ways.
host_kernel_sources = node_kernels + files('protocol/numeric/host_sums.cpp')

sources = host_kernel_sources + other_kernels + files(
  'adapters/allocator.cpp',
  'adapters/c/boundary.cpp',
  'adapters/c/collectives.cpp',
  'adapters/c/communicators.cpp',
  'adapters/c/experts.cpp',
  'adapters/c/managers.cpp',
  'adapters/c/point_to_point.cpp',
  'adapters/c/readers.cpp',
  'adapters/c/regions.cpp',
  'adapters/c/registrations.cpp',
  'adapters/tensor.cpp',
  'adapters/tensor_store.cpp',
  'base/background.cpp',
  'base/host_memory.cpp',
  'base/numa.cpp',
  'base/process_watch.cpp',
  'base/profiler_range.cpp',
  'base/types.cpp',
  'bootstrap/callback.cpp',
  'bootstrap/roster.cpp',
  'bootstrap/threads.cpp',
  'communicator/block_budget.cpp',
  'communicator/communicator.cpp',
  'communicator/communicator_core.cpp',
  'communicator/fault.cpp',
  'communicator/fifo_layout.cpp',
  'communicator/fused_call.cpp',
  'communicator/health.cpp',
  'communicator/host_launcher.cpp',
  'communicator/internode_links.cpp',
  'communicator/point_to_point.cpp',
  'communicator/polling.cpp',
  'communicator/set_up.cpp',
  'communicator/sleep.cpp',
  'communicator/sub_group.cpp',
  'communicator/transfers.cpp',
  'communicator/wait_chain.cpp',
  'device/host_driver.cpp',
  'device/placement.cpp',
  'io/collective.cpp',
  'io/file.cpp',
  'io/pipeline.cpp',
  'io/reader_core.cpp',
  'io/source.cpp',
  'io/stream_reader.cpp',
  'manager/blueprint.cpp',
  'manager/graph_pool.cpp',
  'manager/joint_exit.cpp',
  'manager/manager.cpp',
  'manager/manager_core.cpp',
  'manager/member_gather.cpp',
  'manager/offers.cpp',
  'manager/pause.cpp',
  'manager/recovery.cpp',
  'manager/registration.cpp',
  'manager/registry.cpp',
  'manager/rewiring.cpp',
  'manager/roll_call.cpp',
  'manager/share.cpp',
  'manager/shared_region.cpp',
  'manager/sleep.cpp',
  'manager/wiring.cpp',
  'memory/directory.cpp',
  'memory/free_space.cpp',
  'memory/heap.cpp',
  'memory/heap_reuse.cpp',
  'memory/ordered_space.cpp',
  'memory/pool.cpp',
  'memory/region.cpp',
  'memory/runs.cpp',
  'memory/snapshot.cpp',
  'protocol/wait_hook.cpp',
  'transport/control/peer_links.cpp',
  'transport/control/sockets.cpp',
  'transport/ipc/ipc.cpp',
  'transport/pinned/pinned.cpp',
  'transport/probe.cpp',
  'transport/self_test.cpp',
)
if with_cuda
  sources += compile_cuda.process(node_kernels, other_kernels, 'device/cuda/words.cu')
  sources += files(
    'communicator/cuda_launcher.cpp',
    'device/cuda/api.cpp',
    'device/cuda/backing.cpp',
    'device/cuda/context.cpp',
    'device/cuda/gpus.cpp',
    'device/cuda/ipc.cpp',
    'device/cuda/memory.cpp',
    'device/cuda/pinning.cpp',
    'device/cuda/pointers.cpp',
    'device/cuda/queue.cpp',
    'device/cuda/reaper.cpp',
    'device/cuda/replay_order.cpp',
    'device/cuda/streams.cpp',
    'device/cuda/virtual_memory.cpp',
  )
else
  sources += files('device/cuda_absent.cpp')
endif
if with_nccl
  sources += files('transport/nccl/api.cpp', 'transport/nccl/bootstrap.cpp', 'transport/nccl/windows.cpp')
else
  sources += files('transport/nccl/absent.cpp')
endif
if with_cufile
  sources += files('io/cufile/api.cpp', 'io/cufile/direct.cpp')
else
  sources += files('io/cufile_absent.cpp')
endif
if ucx.found()
  sources += files(
    'transport/ucx/api.cpp',
    'transport/ucx/context.cpp',
    'transport/ucx/fabric.cpp',
    'transport/ucx/notices.cpp',
    'transport/ucx/port.cpp',
    'transport/ucx/process_limits.cpp',
    'transport/ucx/progress.cpp',
    'transport/ucx/scope.cpp',
    'transport/ucx/transports.cpp',
    'transport/ucx/worker.cpp',
  )
else
  sources += files('transport/ucx/absent.cpp')
endif

# GCC would copy and clear a strip of the host's kernels by `rep` instructions, which took half of
# the fused call's time. .clang-tidy lists these too, since Clang does not know them.
copy_in_vectors = cpp.get_supported_arguments(
  '-mmemcpy-strategy=vector_loop:2048:noalign,libcall:-1:noalign',
  '-mmemset-strategy=vector_loop:2048:noalign,libcall:-1:noalign',
  '-mmove-max=256',
  '-mstore-max=256',
)
objects = static_library(
  'userbuffers_objects',
  sources,
  # The first changes no result, and lets the compiler vectorise the conversions of f16.
  cpp_args: ['-fno-trapping-math', copy_in_vectors],
  dependencies: private_headers,
  gnu_symbol_visibility: 'inlineshidden',
  pic: true,
)
# For ub-info and the tests, which look inside.
internals = declare_dependency(link_with: [objects, shared_helpers], dependencies: private_headers)

library = shared_library(
  'userbuffers',
  link_whole: [objects, shared_helpers],
  dependencies: [system_libraries, cuda_runtime],
  # Its threads run until the process ends, so it is never unloaded.
  link_args: ['-Wl,-z,nodelete', '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map'],
  link_depends: 'exports.map',
  soversion: abi_version,
  install: true,
  kwargs: get_option('wheel') ? {'install_dir': package_dir} : {},
)
userbuffers_dep = declare_dependency(link_with: library, include_directories: public_headers)
meson.override_dependency('userbuffers', userbuffers_dep)
