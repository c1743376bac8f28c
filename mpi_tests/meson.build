mpi_tests = executable(
  'ub-mpi-tests',
  'bootstrap_test.cpp',
  'main.cpp',
  dependencies: [suite, mpi],
  override_options: test_options,
)
