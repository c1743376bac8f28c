#!/usr/bin/env bash
# Takes the tests as built under ThreadSanitizer, with the protocol's releases made relaxed, and
# then the command to run them under, if any.
# shellcheck source=tests/programs/harness.sh
source "$(dirname "$0")/harness.sh"
weakened=("${@:2}" "$(realpath "$1")")

test_a_weaker_ordering_is_reported_as_a_race() {
  TSAN_OPTIONS=halt_on_error=1 exits_with 66 "${weakened[@]}" \
    --gtest_filter='Peers.BuffersMayBeOverwrittenAsSoonAsACallHasReturned/host_2'
  printed 'ThreadSanitizer: data race' 'HostBlock'
}

run_tests Sanitizer
