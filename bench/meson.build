bench_sources = files(
  'flags.cpp',
  'host_platform.cpp',
  'json.cpp',
  'main.cpp',
  'measure.cpp',
  'mpi_peer.cpp',
  'report.cpp',
  'table.cpp',
  'workload.cpp',
)
if with_cuda
  bench_sources += [files('cuda_platform.cpp'), compile_cuda.process('copy_kernel.cu')]
endif
if with_nccl
  bench_sources += files('nccl_peer.cpp')
endif

ub_bench = executable(
  'ub-bench',
  bench_sources,
  dependencies: [userbuffers_dep, private_headers, mpi, cli11, json],
  link_with: base,
  override_options: ['optimization=1'],
  install: true,
  install_rpath: program_rpath,
)
