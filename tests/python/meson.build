pytest = ['-m', 'pytest', '--quiet', '--color=no', '-p', 'no:cacheprovider']
python_test = {
  'env': {
    # The built package comes first. The source tree adds the engines' plug-in.
    'PYTHONPATH': ':'.join([
      meson.project_build_root() / 'python', meson.project_source_root() / 'python',
    ]),
    'OMP_NUM_THREADS': '1',
  },
  'depends': python_package,
  'timeout': 1200,
}

# Once a rank has failed, its peers are out of step with it.
ranks = meson.current_source_dir() / 'ranks'
on_each_rank = [pytest, '--exitfirst', ranks]
torchrun = [
  '-m', 'torch.distributed.run', '--local-addr=127.0.0.1', '--rdzv-backend=c10d',
  '--rdzv-endpoint=127.0.0.1:0',
]
under_torchrun = [torchrun, '--nproc-per-node=2', on_each_rank]
test('Python under torchrun', python, kwargs: python_test, args: under_torchrun)
test('Python sub-groups and experts on 4 ranks', python, kwargs: python_test, suite: 'processes',
     args: [torchrun, '--nproc-per-node=4', pytest, '--exitfirst', ranks / 'test_groups.py',
            ranks / 'test_mixtral.py'])
c10d_tests = [pytest, '--exitfirst', meson.current_source_dir() / 'backend']
test('The torch.distributed backend', python, kwargs: python_test,
     args: [torchrun, '--nproc-per-node=2', c10d_tests])
test('The torch.distributed backend on 3 ranks', python, kwargs: python_test, suite: 'processes',
     args: [torchrun, '--nproc-per-node=3', c10d_tests, '-k', 'not compile and not collectives'])
test('The real NCCL under ub-run', ub_run, kwargs: python_test, args: [
  python.full_path(), torchrun, '--nproc-per-node=2', pytest, '--exitfirst',
  meson.current_source_dir() / 'nccl',
])
test('quick, the torch.distributed backend', python, kwargs: python_test, suite: 'quick',
     args: [torchrun, '--nproc-per-node=2', c10d_tests, '-k', 'not compile and not training'])
test('quick, Python', python, kwargs: python_test, suite: 'quick',
     args: [under_torchrun, '-k', 'not compile and not llama and not mixtral'])
alias_target('python-package', python_package)
test('Python under mpirun', find_program('../../scripts/lib/mpirun'), kwargs: python_test,
     suite: 'slow', args: ['-n', '3', python.full_path(), on_each_rank])
programs = meson.current_source_dir() / 'programs'
test('Python processes', python, kwargs: python_test, args: [pytest, programs / 'test_processes.py'])
test('Python examples and benchmarks', python, kwargs: python_test, suite: 'slow',
     args: [pytest, programs, '--ignore', programs / 'test_processes.py'])
test('Python installation', find_program('../programs/pip_test.sh'), args: python.full_path(),
     suite: 'wheels', timeout: 2700)
