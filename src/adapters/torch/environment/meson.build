# Finds Python and what is installed in it. Defines `with_torch`, `python`, `package_dir`,
# `torch_root`, `pybind11_root` and `torch_headers`.

with_torch = get_option('wheel') or get_option('python') != ''
torch_root = ''
if with_torch
  python = import('python').find_installation(get_option('python'), pure: false)
  package_dir = python.get_install_dir() / 'userbuffers'
  locate_package = [
    python, '-c',
    '''
import importlib.util, sys
found = importlib.util.find_spec(sys.argv[1])
print(found.submodule_search_locations[0] if found else "", end="")''',
  ]
  torch_root = run_command(locate_package, 'torch', check: true).stdout()
  if not fs.is_file(torch_root / 'include/torch/csrc/stable/library.h')
    error('@0@ has no PyTorch 2.11 or later'.format(python.full_path()))
  endif
  pybind11_root = run_command(locate_package, 'pybind11', check: true).stdout()
  if pybind11_root == ''
    error('@0@ has no pybind11'.format(python.full_path()))
  endif
  # The folder also holds fmt, which only a wheel takes from there, so that pip needs no package.
  torch_headers = declare_dependency(
    compile_args: (get_option('wheel') ? '-isystem' : '-idirafter') + torch_root / 'include',
  )
endif
