#!/usr/bin/env bash
# Searches every state of each model here with Spin, and shows that each rule is needed.
# shellcheck source=tests/programs/harness.sh
source "$(dirname "$0")/../programs/harness.sh"

model=protocol.pml
most_errors=1 # With 0, the search goes on after each.

# search OPTIMISATION DEFINITION...
search() {
  command -v spin >/dev/null || skip "no Spin"
  local definitions=("${@:2}")
  cp "$root/tests/model/$model" .
  spin "${definitions[@]/#/-D}" -a "$model"
  cc "$1" -w -DSAFETY -DMEMLIM=4000 pan.c -o pan
  output=$(./pan -m10000 -w24 -c"$most_errors") || true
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
test_the_exchange_for_experts_mixes_with_other_calls() { holds CALLS=3 EXPERTS; }
test_ranks_disagree_or_give_up_in_an_exchange() { holds CALLS=1 EXPERTS MISMATCH TIME_OUTS=1; }
test_the_stamp_wraps_around_while_tokens_are_left_out() { holds CALLS=9 EXPERTS WRAP; }
test_ranks_that_disagree_all_fail() { holds CALLS=2 MISMATCH; }
test_either_block_gives_up() { holds CALLS=1 TIME_OUTS=1; }
test_calls_are_queued_behind_those_that_give_up() { holds CALLS=3 ONE_BLOCK STAGING TIME_OUTS=2; }
test_three_ranks_stage_and_disagree() { holds RANKS=3 CALLS=1 ONE_BLOCK STAGING MISMATCH; }
test_three_ranks_give_up() { holds RANKS=3 CALLS=1 ONE_BLOCK TIME_OUTS=1; }
test_either_block_gives_up_under_pinned() { holds CALLS=1 PINNED TIME_OUTS=1 FIRST_GIVES_UP; }
test_calls_are_queued_behind_one_that_gives_up_under_pinned() {
  holds CALLS=2 PINNED ONE_BLOCK STAGING TIME_OUTS=1
}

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
test_with_a_left_out_token_never_stamped_it_is_wrong() {
  breaks "$wrong" WEAKEN=15 CALLS=9 EXPERTS WRAP
}
test_with_poison_in_the_staging_area_it_is_wrong() {
  breaks "$wrong" WEAKEN=14 CALLS=2 FUSED ONE_BLOCK TIME_OUTS=1
}
test_with_a_failure_that_the_device_forgets_it_is_wrong() {
  breaks "$wrong" WEAKEN=16 CALLS=2 PINNED ONE_BLOCK STAGING TIME_OUTS=1
}
test_with_a_failure_on_only_some_boards_it_hangs() {
  breaks "$hang" WEAKEN=17 CALLS=1 PINNED TIME_OUTS=1 FIRST_GIVES_UP
}

fifos() { model=fifos.pml "$@"; }

test_fifos_reuse_their_slots_for_every_kind_of_message() { fifos holds MESSAGES=2; }
test_fifos_keep_requests_open_across_kernels() { fifos holds MESSAGES=2 REQUESTS; }
test_fifos_serve_open_requests_in_every_block() { fifos holds BLOCKS=2 REQUESTS WHOLE_MOVES; }
test_fifos_serve_open_requests_in_a_ring() { fifos holds RANKS=3 REQUESTS WHOLE_MOVES; }
test_fifos_fail_both_ends_of_a_mismatch() { fifos holds BLOCKS=2 MESSAGES=2 ONE_WAY MISMATCH; }
test_fifos_buffer_short_sends() { fifos holds MESSAGES=3 BUFFERED ONE_WAY FAULTS=1; }
test_fifos_let_no_receive_take_a_buffered_send_that_differs() {
  fifos holds BLOCKS=2 MESSAGES=2 ONE_WAY BUFFERED MISMATCH
}
test_fifos_let_either_block_give_up() { fifos holds BLOCKS=2 ONE_WAY FAULTS=1; }
test_fifos_let_a_third_rank_give_up() { fifos holds RANKS=3 SLOTS=1 FAULTS=1 WHOLE_MOVES; }
test_fifos_let_a_rank_abort_with_open_requests() {
  fifos holds MESSAGES=2 ONE_WAY REQUESTS FAULTS=2
}
test_fifos_combine_while_a_rank_gives_up() { fifos holds COMBINE FAULTS=1; }
test_fifos_combine_among_three_ranks() { fifos holds COMBINE RANKS=3 WHOLE_MOVES; }

bad_data="$wrong is_right"
needless_failure="$wrong .*faults>0"
test_fifos_without_a_wait_for_credit_are_wrong() { fifos breaks "$bad_data" WEAKEN=1 ONE_WAY; }
test_fifos_with_a_send_that_ends_once_posted_are_wrong() {
  fifos breaks "$bad_data" WEAKEN=2 ONE_WAY
}
test_fifos_with_such_a_send_let_a_mismatch_succeed() {
  fifos breaks "$wrong .*==odd_message" WEAKEN=2 ONE_WAY MISMATCH
}
test_fifos_without_a_look_at_the_error_word_are_wrong() {
  fifos breaks "$bad_data" WEAKEN=3 ONE_WAY FAULTS=1
}
test_fifos_with_a_block_that_ends_ahead_of_its_kernel_hang() {
  fifos breaks "$hang" WEAKEN=4 BLOCKS=2 REQUESTS LONG WHOLE_MOVES
}
test_fifos_with_an_open_request_read_in_place_are_wrong() {
  fifos breaks "$bad_data" WEAKEN=5 MESSAGES=2 ONE_WAY REQUESTS FAULTS=1
}
test_fifos_without_signatures_are_wrong() { fifos breaks "$bad_data" WEAKEN=6 ONE_WAY MISMATCH; }
test_fifos_with_a_fault_that_is_not_passed_on_are_wrong() {
  fifos breaks "$bad_data" WEAKEN=7 BLOCKS=2 ONE_WAY FAULTS=1
}
test_fifos_that_forget_an_open_message_fail() {
  fifos breaks "$needless_failure" WEAKEN=8 REQUESTS
}
test_fifos_with_credit_ahead_of_the_read_are_wrong() { fifos breaks "$bad_data" WEAKEN=9 ONE_WAY; }
test_fifos_with_a_combine_that_leaves_a_rank_out_fail() {
  fifos breaks "$needless_failure" WEAKEN=10 COMBINE
}
test_fifos_that_send_before_they_receive_hang() { fifos breaks "$hang" WEAKEN=11 COMBINE; }

recovery() { model=recovery.pml "$@"; }

test_recovery_keeps_late_writes_out_of_every_kind_of_call() { recovery holds; }
test_recovery_keeps_late_packets_out_of_both_buffers() {
  recovery holds CALLS_BEFORE=2 CALLS_AFTER=2 KIND=PACKETS
}
test_recovery_joins_survivors_whose_counts_differ() { recovery holds RANKS=3 KIND=PACKETS; }

late_error="$wrong .*ok\|\|"
wrong_new_sum="$wrong .*is_right.*&&has_recovered"
wrong_old_sum="$wrong .*is_right.*!\(has_recovered"
test_recovery_that_clears_the_scratch_in_place_is_wrong_in_both_groups() {
  most_errors=0 recovery search -O1 WEAKEN=1
  printed "$late_error" "$wrong_new_sum" "$wrong_old_sum"
}
test_recovery_that_leaves_the_heap_in_place_is_wrong() {
  recovery breaks "$wrong_new_sum" WEAKEN=2 KIND=IN_PLACE
}
test_recovery_without_a_common_sequence_number_hangs() { recovery breaks "$hang" WEAKEN=3; }
test_recovery_without_a_wait_for_clean_scratch_hangs() { recovery breaks "$hang" WEAKEN=4; }
test_recovery_with_a_stalled_rank_left_untold_is_wrong() {
  recovery breaks "$wrong_old_sum" WEAKEN=5 KIND=IN_PLACE
}

run_tests Model
