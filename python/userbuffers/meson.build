# The build folder holds a whole package, which the tests import.

python_sources = [
  '__init__.py',
  '_autograd.py',
  '_bootstrap.py',
  '_bootstrap_choice.py',
  '_dispatch.py',
  '_error.py',
  '_fake.py',
  '_front.py',
  '_group.py',
  '_import_hook.py',
  '_inductor.py',
  '_manager.py',
  '_mpi_bootstrap.py',
  '_names.py',
  '_native.pyi',
  '_operators.py',
  '_ordering.py',
  '_pools.py',
  '_readers.py',
  '_refusals.py',
  '_registration.py',
  '_registry.py',
  '_requests.py',
  '_streams.py',
  '_sub_groups.py',
  '_torch_bootstrap.py',
  '_waiting.py',
  '_watcher.py',
  'engines.py',
  'py.typed',
]

python_package = [python.extension_module(
  '_native',
  dependencies: torch_adapter,
  gnu_symbol_visibility: 'inlineshidden',
  install: get_option('wheel'),
  install_dir: package_dir,
  # The library lies beside it. `install_rpath` would reach a wheel only with recent build tools.
  link_args: get_option('wheel') ? '-Wl,-rpath,$ORIGIN' : [],
)]
foreach name : python_sources
  python_package += fs.copyfile(name)
endforeach
subdir('_c10d')
if get_option('wheel')
  python.install_sources(python_sources, subdir: 'userbuffers')
  # The engines' plug-in is pure Python, and the tests import it from the source tree.
  install_subdir(
    '../userbuffers_plugin',
    install_dir: python.get_install_dir(),
    install_tag: 'python-runtime',
    exclude_directories: ['__pycache__', '_sglang/__pycache__', '_vllm/__pycache__'],
  )
endif
