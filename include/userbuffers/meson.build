version_parts = meson.project_version().split('.')
configure_file(
  input: 'version.h.in',
  output: 'version.h',
  configuration: {'MAJOR': version_parts[0], 'MINOR': version_parts[1], 'PATCH': version_parts[2]},
  install_dir: get_option('includedir') / 'userbuffers',
)

install_headers(
  'allocator.hpp',
  'bootstrap.hpp',
  'communicator.hpp',
  'dlpack.hpp',
  'error.hpp',
  'experts.hpp',
  'export.hpp',
  'graph_pool.hpp',
  'manager.hpp',
  'memory_resource.hpp',
  'mpi.hpp',
  'options.hpp',
  'peers.hpp',
  'point_to_point.hpp',
  'region.hpp',
  'registration.hpp',
  'rms_norm.hpp',
  'shared_region.hpp',
  'stream_reader.hpp',
  'tensor.hpp',
  'tensor_store.hpp',
  'tensorrt.hpp',
  'thrust.hpp',
  'torch.hpp',
  'types.hpp',
  'userbuffers.h',
  'userbuffers.hpp',
  'version.hpp',
  'wait_loop.hpp',
  subdir: 'userbuffers',
)

public_headers = include_directories('..')
