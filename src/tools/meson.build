ub_info = executable(
  'ub-info',
  'info.cpp',
  'node_check.cpp',
  dependencies: [internals, cli11, mpi],
  override_options: ['optimization=1'],
  install: true,
)
