cuda_flag = with_cuda ? ['-DWITH_CUDA'] : []
examples = [executable('recovery', 'recovery.cpp', dependencies: userbuffers_dep)]

if add_languages('c', native: false, required: false)
  examples += executable(
    'three_ranks',
    'three_ranks.c',
    c_args: cuda_flag,
    dependencies: [userbuffers_dep, cuda_runtime, dependency('threads')],
    link_language: 'cpp',
  )
endif

if mpi.found()
  examples += executable('load_file', 'load_file.cpp', dependencies: [userbuffers_dep, mpi])
  examples += executable(
    'all_reduce',
    'all_reduce.cpp',
    cpp_args: cuda_flag,
    dependencies: [userbuffers_dep, mpi, cuda_runtime],
  )
endif
if with_cuda
  examples += executable(
    'own_kernel',
    compile_cuda.process('own_kernel.cu'),
    dependencies: [userbuffers_dep, cuda_runtime],
    link_language: 'cpp',
  )
endif

# cuBLAS is a separate part of some CUDA installations.
if with_cuda and mpi.found() and cpp.has_header('cublasLt.h', dependencies: cuda_runtime)
  cublas = cpp.find_library('cublasLt', dirs: cuda_library_dirs, required: false)
  if cublas.found()
    examples += executable(
      'mlp_block',
      'mlp_block.cpp',
      dependencies: [userbuffers_dep, mpi, cuda_runtime, cublas],
    )
  endif
endif
