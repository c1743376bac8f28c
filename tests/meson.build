# Unoptimised, to keep the build short. What they call for bulk data is optimised.
test_options = ['optimization=0']

test_support = static_library(
  'test_support',
  'support/expectations.cpp',
  'support/rank.cpp',
  'support/reference.cpp',
  'support/trial.cpp',
  with_cuda ? compile_cuda.process('support/gpu.cu', extra_args: '-I' + meson.current_source_dir())
            : 'support/gpu_absent.cpp',
  dependencies: [private_headers, gtest],
  override_options: ['optimization=2'],
)
suite_objects = static_library(
  'suite',
  'support/worlds.cpp',
  'suite/arguments_test.cpp',
  'suite/failures_test.cpp',
  'suite/graphs_test.cpp',
  'suite/regions_test.cpp',
  'suite/setup_test.cpp',
  'suite/streams_test.cpp',
  'suite/sums_test.cpp',
  'suite/waiting_test.cpp',
  dependencies: [private_headers, gtest],
  override_options: test_options,
)
test_helpers = declare_dependency(
  link_with: test_support,
  include_directories: '.',
  dependencies: [internals, gtest],
)
suite = declare_dependency(link_whole: suite_objects, dependencies: test_helpers)

thread_tests = executable(
  'ub-tests',
  'child_rank.cpp',
  'heap_test.cpp',
  'host_kernel_test.cpp',
  'host_memory_test.cpp',
  'main.cpp',
  'manager_test.cpp',
  'one_thread_test.cpp',
  'placement_test.cpp',
  'processes_test.cpp',
  'settings_test.cpp',
  '../bench/workload.cpp',
  dependencies: suite,
  override_options: test_options,
)

if get_option('b_sanitize') == 'thread'
  # ThreadSanitizer cannot cope with the address randomisation of recent kernels.
  without_randomisation = find_program('setarch')
  too_slow = ['*cuda*', '*host_4', '*host_5', '*host_6', '*host_7', '*host_8', '*host_16',
              'Formats.*', '*InEveryBatch*', '*BeyondThirtyOneBits*']
  test('threads under ThreadSanitizer', without_randomisation,
       args: ['-R', thread_tests, '--gtest_filter=-' + ':'.join(too_slow)],
       env: ['TSAN_OPTIONS=halt_on_error=1'], timeout: 900)
  weakened = executable(
    'ub-weakened-tests',
    'child_rank.cpp',
    'main.cpp',
    host_launcher_source,
    cpp_args: ['-U__ATOMIC_RELEASE', '-D__ATOMIC_RELEASE=__ATOMIC_RELAXED'],
    dependencies: suite,
    override_options: test_options,
  )
  test('a weakened ordering', find_program('programs/weakened_test.sh'), args: weakened)
else
  test('threads', thread_tests, timeout: 1800)
  if with_tools and mpi.found()
    test('programs', find_program('programs/tools_test.sh'), args: meson.project_build_root(),
         depends: [ub_info, ub_bench, example], timeout: 900)
    test('installation', find_program('programs/install_test.sh'), args: meson.project_build_root(),
         depends: [ub_info, ub_bench, library], timeout: 900)
  endif
endif
