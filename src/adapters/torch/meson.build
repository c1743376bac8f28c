# The sources of userbuffers._native. They call the library through its public interface.

torch_adapter = declare_dependency(
  sources: files(
    'call.cpp',
    'collective_operators.cpp',
    'cuda.cpp',
    'dtype.cpp',
    'expert_layout.cpp',
    'expert_operators.cpp',
    'front.cpp',
    'group.cpp',
    'handle.cpp',
    'heap.cpp',
    'interpreter.cpp',
    'memory_operators.cpp',
    'module.cpp',
    'new_tensor.cpp',
    'norm_operands.cpp',
    'norm_operators.cpp',
    'open_requests.cpp',
    'operand.cpp',
    'point_to_point_operators.cpp',
    'reader.cpp',
    'refusals.cpp',
    'segments.cpp',
    'transfer.cpp',
    'turn_operators.cpp',
    'uneven_operators.cpp',
  ),
  compile_args: '-isystem' + pybind11_root / 'include',
  # The package imports torch first, so this is found among the loaded libraries.
  link_args: ['-L' + torch_root / 'lib', '-ltorch_cpu'],
  link_with: shared_helpers,
  include_directories: '../..',
  dependencies: [
    userbuffers_dep, fmt, system_libraries, torch_headers, python.dependency(include_type: 'system'),
  ],
)
