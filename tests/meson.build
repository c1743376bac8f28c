# Unoptimised, to keep the build short, and built by `meson test`. What they call for bulk data is
# optimised.
test_options = {'override_options': ['optimization=0'], 'build_by_default': false}
is_sanitized = get_option('b_sanitize') != 'none'
if is_sanitized  # Instrumenting the headers once for each file takes minutes.
  test_options += {'override_options': ['optimization=0', 'unity=on', 'unity_size=14']}
endif

test_support = static_library(
  'test_support',
  'support/expectations.cpp',
  'support/expert_trial.cpp',
  'support/flawed_driver.cpp',
  with_cuda ? 'support/green_context.cpp' : [],
  'support/guarded.cpp',
  'support/norm_reference.cpp',
  'support/norm_trial.cpp',
  'support/pairwise.cpp',
  'support/rank.cpp',
  'support/reference.cpp',
  'support/transfer.cpp',
  'support/trial.cpp',
  with_cuda ? compile_cuda.process('support/gpu.cu', extra_args: '-I' + meson.current_source_dir())
            : 'support/gpu_absent.cpp',
  dependencies: [private_headers, gtest],
  override_options: ['optimization=2'],
  build_by_default: false,
)
suite_objects = static_library(
  'suite',
  'support/worlds.cpp',
  'suite/all_to_all_test.cpp',
  'suite/arguments_test.cpp',
  'suite/experts_test.cpp',
  'suite/failures_test.cpp',
  'suite/graph_pools_test.cpp',
  'suite/graphs_test.cpp',
  'suite/green_contexts_test.cpp',
  'suite/loading_test.cpp',
  'suite/local_norm_test.cpp',
  'suite/nodes_test.cpp',
  'suite/norm_arguments_test.cpp',
  'suite/norm_epilogues_test.cpp',
  'suite/norm_test.cpp',
  'suite/paths_test.cpp',
  'suite/point_to_point_test.cpp',
  'suite/polling_test.cpp',
  'suite/recovery_test.cpp',
  'suite/refusals_test.cpp',
  'suite/regions_test.cpp',
  'suite/registration_test.cpp',
  'suite/roll_call_test.cpp',
  'suite/setup_test.cpp',
  'suite/sharing_test.cpp',
  'suite/sleep_test.cpp',
  'suite/streams_test.cpp',
  'suite/sub_groups_test.cpp',
  'suite/sums_test.cpp',
  'suite/transfers_test.cpp',
  'suite/tuning_test.cpp',
  'suite/waiting_test.cpp',
  dependencies: [private_headers, gtest],
  kwargs: test_options,
)
test_helpers = declare_dependency(
  link_with: test_support,
  include_directories: '.',
  dependencies: [internals, gtest],
)
suite = declare_dependency(link_whole: suite_objects, dependencies: test_helpers)

conformance = declare_dependency(
  link_whole: static_library(
    'conformance', 'adapters/conformance.cpp', dependencies: test_helpers, kwargs: test_options),
  dependencies: test_helpers,
)

with_resource = with_cuda and cuda_version.version_compare('>=12.6')
thread_tests = executable(
  'ub-tests',
  'adapters/allocator_test.cpp',
  'adapters/c_exchange_test.cpp',
  'adapters/c_experts_test.cpp',
  'adapters/c_groups_test.cpp',
  'adapters/c_norm_test.cpp',
  'adapters/c_point_to_point_test.cpp',
  'adapters/c_reader_test.cpp',
  'adapters/c_registration_test.cpp',
  'adapters/c_sleep_test.cpp',
  'adapters/c_test.cpp',
  'adapters/memory_resource_test.cpp',
  'adapters/tensor_store_test.cpp',
  'adapters/tensor_test.cpp',
  get_option('tensorrt_include_dirs').length() == 0 ? 'adapters/tensorrt_test.cpp' : [],
  with_resource ? compile_cuda.process('adapters/thrust_user.cu', extra_args: '-I' + meson.current_source_dir()) : [],
  'child_rank.cpp',
  'context_test.cpp',
  'internode_test.cpp',
  'fork_test.cpp',
  'formats_test.cpp',
  'heap_property_test.cpp',
  'heap_test.cpp',
  'host_kernel_test.cpp',
  'host_memory_test.cpp',
  with_cufile ? 'io/cufile_test.cpp' : [],
  'io/paths_test.cpp',
  'io/reader_test.cpp',
  'io/reading.cpp',
  'main.cpp',
  'manager_test.cpp',
  with_nccl ? 'nccl_mapping_test.cpp' : [],
  ucx.found() ? [
    'network/connecting_test.cpp',
    'network/delivery_test.cpp',
    'network/large_world_test.cpp',
    'network/many_ranks_test.cpp',
    'network/process_test.cpp',
    'network/transports_test.cpp',
    'soak/job.cpp',
  ] : [],
  'one_thread_test.cpp',
  'peer_links_test.cpp',
  'placement_test.cpp',
  'plan_test.cpp',
  'process_state_test.cpp',
  'processes_test.cpp',
  'registry_test.cpp',
  'settings_test.cpp',
  'trust_test.cpp',
  'tuning_table_test.cpp',
  '../bench/numbers.cpp',
  '../bench/pattern.cpp',
  cpp_args: with_resource ? ['-DWITH_RESOURCE'] : [],
  dependencies: [suite, conformance],
  kwargs: test_options,
)

tensorrt_count = 0
foreach folder : get_option('tensorrt_include_dirs')
  tensorrt_count += 1
  test('TensorRT of ' + folder, executable(
    'ub-tensorrt-tests-@0@'.format(tensorrt_count),
    'adapters/main.cpp',
    'adapters/tensorrt_test.cpp',
    cpp_args: ['-DWITH_TENSORRT', '-isystem' + folder],
    dependencies: conformance,
    kwargs: test_options,
  ), timeout: 300)
endforeach

if with_torch
  torch_libraries = ['-ltorch_cpu', '-lc10']
  if with_cuda and fs.is_file(torch_root / 'lib/libc10_cuda.so')
    # Nothing names a symbol of torch_cuda. Loading it registers the backend.
    torch_libraries += ['-lc10_cuda', '-Wl,--no-as-needed,-ltorch_cuda,--as-needed']
  endif
  test('userbuffers/torch.hpp', executable(
    'ub-torch-tests',
    'adapters/main.cpp',
    'adapters/torch_test.cpp',
    link_args: ['-L' + torch_root / 'lib', torch_libraries, '-Wl,--allow-shlib-undefined'],
    build_rpath: torch_root / 'lib',
    dependencies: [conformance, torch_headers],
    kwargs: test_options,
  ), timeout: 300)
  subdir('python')
endif

# Sanitizers cannot cope with the address randomisation of some kernels, and some containers do not
# let it be switched off.
may_switch_off = run_command('sh', '-c', 'setarch -R true', check: false).returncode() == 0
launcher = may_switch_off ? ['setarch', '-R'] : []
too_slow = ['*cuda*', 'Large/*', 'Uneven/*', '*ManyRanks*', 'LargeWorld.*', '*pinned_3', '*pinned_4', '*pinned_aabb*',
            '*host_4', '*host_5', '*host_6', '*host_7', '*host_8', '*host_16',
            '*host_abb*', '*host_abc*', '*host_aabb*', '*host_aaab_tcp', 'Formats.*', '*InEveryBatch*', '*ThirtyOne*',
            '*EverySixteenBit*', '*EveryNormedValue*', '*TheWidestRows*host_3']
# The suite's larger worlds, which are left to `scripts/test all`.
sweeps = ':'.join(['Uneven/*', '*pinned_3', '*pinned_4',
                   '*_5', '*_6', '*_7', '*_8', '*_16', '*_abcd_*', '*_abcbcb_*', '*_aabb_sm', '*_aaab_tcp'])
# Many of these tests only wait, so scripts/test runs two halves side by side.
foreach half : ['0', '1']
  if not is_sanitized
    test('threads in larger worlds, half ' + half, thread_tests, suite: 'slow-halves', timeout: 1800,
         args: '--gtest_filter=' + sweeps + '-Large/*', env: ['GTEST_TOTAL_SHARDS=2', 'GTEST_SHARD_INDEX=' + half])
  endif
  test('threads, half ' + half, find_program('env'), suite: 'halves', timeout: 1800,
       args: is_sanitized ? [launcher, thread_tests, '--gtest_filter=-*host_ab_*:' + ':'.join(too_slow)]
                          : [thread_tests, '--gtest_filter=-Large/*:' + sweeps],
       env: ['GTEST_TOTAL_SHARDS=2', 'GTEST_SHARD_INDEX=' + half,
             'TSAN_OPTIONS=halt_on_error=1',
             'UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1',
             # The leak check misreads the thread-local storage of a library that was loaded late.
             'ASAN_OPTIONS=intercept_tls_get_addr=0'])
endforeach

if not is_sanitized
  test('worlds of up to 256 ranks', thread_tests, suite: 'large', timeout: 1800, args: '--gtest_filter=Large/*')
endif

# For `scripts/test quick`.
not_quick = too_slow + ['*host_ab_sm', '*host_aab*', '*host_aaab*', '*AcrossAWrapAround*host_3',
                        'Pair.*pinned*', 'Peers.*pinned*']
foreach half : ['0', '1']
  test('quick, half ' + half, thread_tests, suite: 'quick', timeout: 600,
       args: '--gtest_filter=-' + ':'.join(not_quick),
       env: ['GTEST_TOTAL_SHARDS=2', 'GTEST_SHARD_INDEX=' + half])
endforeach

# The core of the suite, for a cross build. Tests that start or inspect processes are left out.
core = ['AnyWorld.*', 'Peers.*', 'Pair.Every*', 'Protocol.*', 'Heap*']
foreach half : meson.is_cross_build() ? ['0', '1'] : []
  test('emulated, half ' + half, thread_tests, suite: 'emulated', timeout: 1200,
       args: '--gtest_filter=' + ':'.join(core) + '-' + ':'.join(not_quick),
       env: ['GTEST_TOTAL_SHARDS=2', 'GTEST_SHARD_INDEX=' + half])
endforeach

if get_option('b_sanitize') == 'thread'
  weakened = executable(
    'ub-weakened-tests',
    'child_rank.cpp',
    'main.cpp',
    host_kernel_sources,
    cpp_args: ['-U__ATOMIC_RELEASE', '-D__ATOMIC_RELEASE=__ATOMIC_RELAXED'],
    dependencies: suite,
    kwargs: test_options,
  )
  test('a weakened ordering', find_program('programs/weakened_test.sh'), args: [weakened, launcher])
elif not is_sanitized
  if cpp.get_id() == 'gcc'  # Other compilers have other hooks.
    hooked_kernels = static_library(
      'hooked_kernels',
      host_kernel_sources,
      cpp_args: ['-fsanitize=thread', '-fno-builtin-memcpy', '-U_FORTIFY_SOURCE'],
      dependencies: private_headers,
      kwargs: test_options,
    )
    test('traffic', executable(
      'ub-traffic-tests',
      'traffic/meter.cpp',
      'traffic/traffic_test.cpp',
      link_whole: hooked_kernels,
      link_args: '-Wl,--wrap=memcpy',
      dependencies: test_helpers,
      kwargs: test_options,
    ), timeout: 300)
  endif
  subdir('stand_in')
  test('layers', find_program('programs/layers_test.sh'))
  test('without root', find_program('programs/rootless_test.sh'), suite: 'static', timeout: 600)
  test('the model', find_program('model/model_test.sh'), suite: 'static', timeout: 900)
  if with_cuda
    test('architectures', find_program('programs/architectures_test.sh'), suite: 'static',
         args: [meson.project_build_root(), nvcc.full_path(), nvcc_basics], timeout: 600)
  endif
  if with_nccl and with_torch
    test('the oldest NCCL', find_program('programs/oldest_nccl_test.sh'), suite: 'static',
         args: [meson.project_build_root(), python.full_path()], timeout: 900)
  endif
  if with_cuda and get_option('tests').enabled()
    test('PTX', find_program('programs/ptx_test.sh'), args: meson.project_build_root(),
         depends: thread_tests)
  endif
  if with_tools and mpi.found()
    profiler = with_nvtx ? shared_module(
      'nvtx_printer', 'programs/nvtx_printer.cpp', dependencies: cuda_runtime.partial_dependency(compile_args: true),
      kwargs: test_options) : []
    test('programs', find_program('programs/tools_test.sh'), args: meson.project_build_root(),
         depends: [ub_info, ub_bench, allocation_bench, read_bench, sleep_bench, examples, profiler], timeout: 900)
    looping_rank = executable(
      'ub-looping-rank', 'programs/looping_rank.cpp', dependencies: userbuffers_dep, kwargs: test_options)
    test('networks', find_program('programs/network_test.sh'), args: meson.project_build_root(),
         depends: [ub_info, looping_rank], timeout: 300)
    test('installation', find_program('programs/install_test.sh'), args: meson.project_build_root(),
         depends: [ub_info, ub_bench, ub_run, library, stand_in_library, mock_nccl], timeout: 900)
  endif
endif
