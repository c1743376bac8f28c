import('pkgconfig').generate(
  name: 'userbuffers',
  description: 'Registered buffers and fast collectives for multi-GPU inference',
  libraries: ['-L${libdir}', '-luserbuffers'],
  install_dir: get_option('libdir') / 'pkgconfig',
)

# Paths within the installation are relative, so that it can be moved.
relative_path = ['realpath', '--canonicalize-missing', '--no-symlinks', '--relative-to']
libdir = get_option('prefix') / get_option('libdir')
libdir_to_includedir = run_command(
  relative_path, libdir, get_option('prefix') / get_option('includedir'), check: true,
).stdout().strip()
program_rpath = '$ORIGIN' / run_command(
  relative_path, get_option('prefix') / get_option('bindir'), libdir, check: true,
).stdout().strip()

foreach name : ['userbuffersConfig.cmake', 'userbuffersConfigVersion.cmake']
  configure_file(
    input: name + '.in',
    output: name,
    configuration: {
      'VERSION': meson.project_version(),
      'ABI_VERSION': abi_version,
      'LIBDIR_TO_INCLUDEDIR': libdir_to_includedir,
    },
    install_dir: get_option('libdir') / 'cmake/userbuffers',
  )
endforeach
