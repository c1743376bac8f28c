project(
  'userbuffers',
  'cpp',
  version: '0.2.0',
  meson_version: '>=1.0',
  default_options: ['cpp_std=c++20', 'buildtype=release', 'warning_level=2'],
)

# Rises when programs have to be recompiled.
abi_version = '1'

cpp = meson.get_compiler('cpp')
# A result's bits must not depend on where the compiler chose to fuse a multiplication.
add_project_arguments('-Wshadow', '-ffp-contract=off', language: 'cpp')

fs = import('fs')
subdir('src/adapters/torch/environment')
if get_option('wheel') and fs.is_dir(torch_root / 'include/fmt')
  fmt = torch_headers
else
  fmt = dependency('fmt', version: '>=8', include_type: 'system').partial_dependency(
    compile_args: true, includes: true,
  )
endif
system_libraries = [dependency('threads'), dependency('dl'), cpp.find_library('rt')]
cli11 = dependency('CLI11', required: get_option('tools'), include_type: 'system')
json = dependency('nlohmann_json', required: get_option('tools'), include_type: 'system')
gtest = dependency('gtest', required: get_option('tests'), include_type: 'system')
mpi = dependency('mpi', language: 'cpp', required: get_option('mpi'), include_type: 'system')
if mpi.found()
  mpi = declare_dependency(
    dependencies: mpi,
    compile_args: ['-DOMPI_SKIP_MPICXX', '-DMPICH_SKIP_MPICXX'],
    link_args: '-Wl,--as-needed',
  )
endif

ucx = dependency('ucx', version: '>=1.12', required: get_option('ucx'), include_type: 'system')

subdir('src/device/cuda/toolkit')
subdir('include/userbuffers')
subdir('src')
subdir('src/adapters/nccl')
if with_torch
  subdir('src/adapters/torch')
  subdir('python/userbuffers')
endif
with_tools = cli11.found() and json.found()
if not get_option('wheel')
  subdir('packaging')
endif
subdir('src/tools')
if get_option('wheel')
  subdir_done()
endif
if with_tools
  subdir('bench')
endif
subdir('examples')
if gtest.found()
  subdir('tests')
  if mpi.found()
    subdir('mpi_tests')
  endif
  if with_tools
    subdir('tests/soak')
  endif
endif

summary({
  'CUDA': with_cuda ? 'sm_' + ', sm_'.join(cuda_architectures) : false,
  'MPI': mpi.found(),
  'NCCL': with_nccl,
  'cuFile': with_cufile,
  'UCX': ucx.found(),
  'PyTorch': with_torch ? torch_root : false,
  'tests': gtest.found(),
}, bool_yn: true)
