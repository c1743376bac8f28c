mock_nccl = shared_library(
  'nccl',
  'mock/collectives.cpp',
  'mock/communicators.cpp',
  'mock/core.cpp',
  include_directories: '../../src',
  dependencies: system_libraries,
  soversion: '2',
  kwargs: test_options,
)
mock_cuda = shared_module(
  'mock_cuda',
  'mock/cuda.cpp',
  link_args: '-Wl,-soname,libcuda.so.1',
  kwargs: test_options,
)
stand_in_tests = executable(
  'ub-stand-in-tests',
  'calls_test.cpp',
  'communicators_test.cpp',
  'failures_test.cpp',
  'groups_test.cpp',
  'job.cpp',
  'memory_test.cpp',
  'sleep_test.cpp',
  with_nccl ? 'nccl_header_test.cpp' : [],
  include_directories: '../../src',
  cpp_args: '-DUB_MOCK_CUDA="@0@"'.format(mock_cuda.full_path()),
  link_with: mock_nccl,
  link_depends: mock_cuda,
  dependencies: [
    gtest,
    system_libraries,
    with_nccl ? [cuda_runtime.partial_dependency(compile_args: true), nccl_headers] : [],
  ],
  kwargs: test_options,
)
test('the stand-in for NCCL', ub_run, args: stand_in_tests, depends: stand_in_library, timeout: 600)
test('ub-run', find_program('binding_test.sh'), depends: [ub_run, stand_in_library, mock_nccl],
     args: [meson.project_build_root(), with_torch ? python.full_path() : []], timeout: 300)
