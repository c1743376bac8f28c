#!/usr/bin/env bash
# Searches every state of protocol.pml with Spin, and shows that each rule is needed.
# shellcheck source=tests/programs/harness.sh
source "$(dirname "$0")/../programs/harness.sh"

# search OPTIMISATION DEFINITION...
search() {
  command -v spin >/dev/null || skip "no Spin"
  local definitions=("${@:2}")
  cp "$root/tests/model/protocol.pml" .
  spin "${definitions[@]/#/-D}" -a protocol.pml
  cc "$1" -w -DSAFETY -DMEMLIM=4000 pan.c -o pan
  output=$(./pan -m10000 -w24) || true
}

holds() {
  search -O1 "$@"
  printed 'errors: 0$'
  if grep -E 'not completed|too small' <<<"$output"; then fail "the search was cut short"; fi
}

# breaks PATTERN DEFINITION...
breaks() {
  search -O0 "${@:2}"
  printed 'errors: 1$' "^pan:1: $1"
}

test_algorithms_and_grids_mix() { holds CALLS=3; }
test_a_rank_stages_in_rounds() { holds CALLS=2 STAGING; }
test_results_replace_the_pushed_inputs() { holds CALLS=2 ONE_BLOCK STAGING OVERWRITES; }
test_a_registration_comes_and_goes() { holds CALLS=2 REGISTERED; }
test_the_fused_algorithms_mix() { holds CALLS=2 FUSED; }
test_a_block_of_a_fused_call_gives_up() { holds CALLS=1 FUSED TIME_OUTS=1; }
test_a_second_kernel_follows_a_pull() { holds CALLS=3 FUSED ONE_BLOCK TIME_OUTS=1; }
test_the_stamp_wraps_around() { holds CALLS=9 WRAP; }
test_ranks_that_disagree_all_fail() { holds CALLS=2 MISMATCH; }
test_either_block_gives_up() { holds CALLS=1 TIME_OUTS=1; }
test_calls_are_queued_behind_those_that_give_up() { holds CALLS=3 ONE_BLOCK STAGING TIME_OUTS=2; }
test_three_ranks_stage_and_disagree() { holds RANKS=3 CALLS=1 ONE_BLOCK STAGING MISMATCH; }
test_three_ranks_give_up() { holds RANKS=3 CALLS=1 ONE_BLOCK TIME_OUTS=1; }

hang='invalid end state'
wrong='assertion violated'
test_without_rule_1_it_fails() { breaks "($hang|$wrong)" WEAKEN=1 CALLS=3; }
test_without_rule_2_it_hangs() { breaks "$hang" WEAKEN=2 CALLS=3 ONE_BLOCK; }
test_without_rule_3_it_is_wrong() { breaks "$wrong" WEAKEN=3 CALLS=2 MISMATCH; }
test_without_rule_4_it_is_wrong() { breaks "$wrong" WEAKEN=4 CALLS=9 WRAP; }
test_without_rule_5_it_is_wrong() { breaks "$wrong" WEAKEN=5 CALLS=9 WRAP; }
test_without_rule_6_it_is_wrong() { breaks "$wrong" WEAKEN=6 CALLS=1 ONE_BLOCK TIME_OUTS=1; }
test_without_rule_7_it_is_wrong() { breaks "$wrong" WEAKEN=7 CALLS=3 ONE_BLOCK TIME_OUTS=2; }
test_without_the_barrier_after_staging_it_is_wrong() { breaks "$wrong" WEAKEN=8 CALLS=1 STAGING; }
test_with_an_unfinished_sum_passed_on_it_is_wrong() {
  breaks "$wrong" WEAKEN=9 CALLS=1 ONE_BLOCK TIME_OUTS=1
}
test_without_a_barrier_between_rounds_it_is_wrong() { breaks "$wrong" WEAKEN=10 CALLS=1 FUSED; }
test_with_blocks_that_differ_on_a_registration_it_fails() {
  breaks "($hang|$wrong)" WEAKEN=11 CALLS=1 REGISTERED
}
test_with_unfinished_statistics_passed_on_it_is_wrong() {
  breaks "$wrong" WEAKEN=12 CALLS=1 FUSED TIME_OUTS=1
}
test_with_an_opening_barrier_that_only_some_count_it_fails() {
  breaks "($hang|$wrong)" WEAKEN=13 CALLS=2 REGISTERED
}
test_with_poison_in_the_staging_area_it_is_wrong() {
  breaks "$wrong" WEAKEN=14 CALLS=2 FUSED ONE_BLOCK TIME_OUTS=1
}

run_tests Model
