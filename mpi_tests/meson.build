mpi_tests = executable(
  'ub-mpi-tests',
  'bootstrap_test.cpp',
  'main.cpp',
  with_nccl ? 'nccl_test.cpp' : [],
  dependencies: [suite, mpi],
  kwargs: test_options,
)

# `scripts/test` runs the first of these, and `scripts/test all` the others too.
further_paths = '*host_pinned_2:*host_ab_sm'
foreach name, run : {
  '2 mpirun ranks': {'ranks': '2', 'filter': '-' + further_paths, 'suite': []},
  '2 mpirun ranks on further paths': {'ranks': '2', 'filter': further_paths, 'suite': 'processes'},
  '3 mpirun ranks': {'ranks': '3', 'filter': '*', 'suite': 'processes'},
  '4 mpirun ranks': {'ranks': '4', 'filter': '*', 'suite': 'slow'},
  '8 mpirun ranks': {'ranks': '8', 'filter': '*', 'suite': 'slow'},
}
  test(name, find_program('../scripts/lib/mpirun'), suite: run['suite'], timeout: 1800,
       args: ['-n', run['ranks'], mpi_tests, '--gtest_color=no', '--gtest_filter=' + run['filter']])
endforeach
test('quick, MPI', find_program('../scripts/lib/mpirun'), suite: 'quick', timeout: 600,
     args: ['-n', '2', mpi_tests, '--gtest_color=no', '--gtest_filter=*Mpi*host_2:*StartUp*host_2:Any*host_2'])
