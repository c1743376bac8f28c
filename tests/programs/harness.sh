# shellcheck shell=bash
# Sourced by the tests that run whole programs. It reports as GoogleTest does.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
unset "${!USERBUFFERS_@}"

fail() {
  printf '%s\n' "$@"
  exit 1
}

skip() {
  echo "$1"
  exit 77
}

ranks() { "$root/scripts/lib/mpirun" -n "$@"; }

# exits_with STATUS COMMAND...: leaves all that it printed in $output.
exits_with() {
  local status=0
  output=$("${@:2}" 2>&1) || status=$?
  ((status == $1)) || fail "${*:2}" "exited with $status, not $1:" "$output"
}

# printed PATTERN...: each extended regular expression matches a line of $output.
printed() {
  local pattern
  for pattern; do grep -qE -- "$pattern" <<<"$output" || fail "no '$pattern' in:" "$output"; done
}

# carries_a_sum UB_RUN MOCK_NCCL: under that ub-run, a program that opens that NCCL is carried.
carries_a_sum() {
  TMPDIR=$PWD USERBUFFERS_BACKEND=host USERBUFFERS_HEAP_SIZE=0 exits_with 0 "$1" --report \
    python3 "$root/tests/stand_in/opens_nccl.py" "$2"
  printed '^the sum is 3' 'carried 2 calls.* and forwarded 0$'
}

# run_tests SUITE: each function named test_*, in an empty folder. A failing command fails it.
run_tests() {
  local name start folder verdict status=0
  for name in $(compgen -A function test_); do
    echo "[ RUN      ] $1.${name#test_}"
    start=$(date +%s%3N)
    folder=$(mktemp -d)
    (
      set -euo pipefail
      cd "$folder"
      "$name"
    )
    case $? in
      0) verdict='      OK' ;;
      77) verdict=' SKIPPED' ;;
      *) verdict=' FAILED ' status=1 ;;
    esac
    rm -rf "$folder"
    echo "[ $verdict ] $1.${name#test_} ($(($(date +%s%3N) - start)) ms)"
  done
  return "$status"
}
