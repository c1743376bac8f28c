platform_sources = files('host_platform.cpp')
if with_cuda
  platform_sources += [files('cuda_platform.cpp'), compile_cuda.process('copy_kernel.cu')]
endif
platform = declare_dependency(
  link_with: [
    static_library('platform', platform_sources, dependencies: private_headers),
    shared_helpers,
  ],
  dependencies: [userbuffers_dep, private_headers],
)

allocation_bench = executable('ub-allocation-bench', 'allocation.cpp', dependencies: platform)
read_bench = executable('ub-read-bench', 'reading.cpp', dependencies: platform)

if mpi.found()
  sleep_bench = executable('ub-sleep-bench', 'sleep.cpp', dependencies: [platform, mpi])
  subdir('engines')
  with_cublas = with_cuda and cpp.has_header('cublas_v2.h', dependencies: cuda_runtime)
  ub_bench = executable(
    'ub-bench',
    'buffers.cpp',
    'baselines.cpp',
    'flags.cpp',
    'json.cpp',
    'main.cpp',
    'measure.cpp',
    'moe_case.cpp',
    'mpi_baseline.cpp',
    'norm_reference.cpp',
    'norm_case.cpp',
    'numbers.cpp',
    'ours.cpp',
    'parts.cpp',
    'pattern.cpp',
    'plain_case.cpp',
    'random_routing.cpp',
    'registered.cpp',
    'results.cpp',
    'start.cpp',
    'text.cpp',
    'tune.cpp',
    'tuning_file.cpp',
    'watchdog.cpp',
    'workload.cpp',
    engine_sources,
    with_cuda ? compile_cuda.process('norm_kernel.cu') : [],
    with_nccl ? 'nccl_baseline.cpp' : [],
    with_cublas ? 'cublas_gemm.cpp' : [],
    cpp_args: '-DUB_WITH_CUBLAS=@0@'.format(with_cublas.to_int()),
    dependencies: [platform, mpi, cli11, json],
    override_options: ['optimization=1'],
    install: true,
    install_rpath: program_rpath,
  )
endif
