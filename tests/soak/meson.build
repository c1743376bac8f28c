ub_soak = executable(
  'ub-soak',
  'campaign.cpp',
  'draw.cpp',
  'job.cpp',
  'main.cpp',
  'mix.cpp',
  'soak.cpp',
  include_directories: '../../bench',
  dependencies: [test_helpers, cli11],
  override_options: ['optimization=1'],
  build_by_default: false,
)
test('soak', find_program('../programs/soak_test.sh'), args: ub_soak, timeout: 600)
