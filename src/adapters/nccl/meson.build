# The two libraries behind ub-run. They lie beside libuserbuffers, which they use as any program does.
# Neither has "libnccl" in its name, since DeepEP takes two such paths for two copies of NCCL.

beside_the_library = {
  'gnu_symbol_visibility': 'inlineshidden',
  'install': true,
  'install_dir': get_option('wheel') ? package_dir : get_option('libdir'),
  'install_tag': 'runtime',
}
stand_in_library = shared_library(
  'userbuffers_stand_in',
  'abort.cpp',
  'arena.cpp',
  'batch.cpp',
  'call.cpp',
  'collectives.cpp',
  'communicators.cpp',
  'context.cpp',
  'errors.cpp',
  'group.cpp',
  'meeting.cpp',
  'memory.cpp',
  'nccl.cpp',
  'set_up.cpp',
  'side_table.cpp',
  'sleep.cpp',
  'tally.cpp',
  include_directories: '../..',
  link_with: shared_helpers,
  dependencies: [userbuffers_dep, fmt, system_libraries],
  link_args: [
    '-Wl,-z,nodelete',
    get_option('wheel') ? '-Wl,-rpath,$ORIGIN' : [],
    '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
  ],
  link_depends: 'exports.map',
  install_rpath: '$ORIGIN',
  kwargs: beside_the_library,
)

# It enters every process under ub-run, so it needs only the C library. Its dlsym has to end in a
# tail call, which takes optimisation.
preload_library = shared_library(
  'userbuffers_preload',
  'preload/exports.cpp',
  'preload/routes.cpp',
  include_directories: '../..',
  cpp_args: [
    '-fno-exceptions',
    '-DUB_STAND_IN_LIBRARY="@0@"'.format(fs.name(stand_in_library.full_path())),
  ],
  dependencies: dependency('dl'),
  override_options: ['optimization=2', 'b_sanitize=none', 'b_coverage=false'],
  kwargs: beside_the_library,
)
