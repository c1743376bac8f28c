version_parts = meson.project_version().split('.')
configure_file(
  input: 'version.hpp.in',
  output: 'version.hpp',
  configuration: {'MAJOR': version_parts[0], 'MINOR': version_parts[1], 'PATCH': version_parts[2]},
  install_dir: get_option('includedir') / 'userbuffers',
)

install_headers(
  'bootstrap.hpp',
  'communicator.hpp',
  'error.hpp',
  'export.hpp',
  'manager.hpp',
  'mpi.hpp',
  'options.hpp',
  'region.hpp',
  'types.hpp',
  'userbuffers.hpp',
  subdir: 'userbuffers',
)

public_headers = include_directories('..')
