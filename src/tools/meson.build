ub_run = executable(
  'ub-run',
  'run.cpp',
  include_directories: ['..', public_headers],
  link_with: [preload_library, shared_helpers],
  dependencies: [fmt, system_libraries],
  # `install_rpath` would reach a wheel only with recent build tools.
  link_args: get_option('wheel') ? '-Wl,-rpath,$ORIGIN' : [],
  install: true,
  kwargs: get_option('wheel') ? {'install_dir': package_dir} : {'install_rpath': program_rpath},
)
if get_option('wheel')
  python.install_sources('userbuffers_run.py')
endif

if with_tools
  ub_info = executable(
    'ub-info',
    'info.cpp',
    'node_check.cpp',
    dependencies: [internals, cli11, mpi],
    override_options: ['optimization=1'],
    install: true,
  )
endif
