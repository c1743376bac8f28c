example = executable(
  'all_reduce',
  'all_reduce.cpp',
  cpp_args: with_cuda ? ['-DWITH_CUDA'] : [],
  dependencies: [userbuffers_dep, mpi, cuda_runtime],
)
