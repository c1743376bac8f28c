#!/usr/bin/env bash
# Short runs of ub-soak, which it takes.
# shellcheck source=tests/programs/harness.sh
source "$(dirname "$0")/harness.sh"
soak=$(realpath "$1")
export UCX_NET_DEVICES=lo UCX_TLS=tcp

need_ucx() { [[ $("$soak" --nodes ab --calls 1 2>&1) != *'no UCX'* ]] || skip "no UCX"; }

test_a_random_mix_is_right_on_one_node() {
  exits_with 0 "$soak" --ranks 3 --calls 50000
  printed '^500[0-9]{2} calls on each rank, none wrong'
}

test_a_random_mix_is_right_across_nodes() {
  need_ucx
  exits_with 0 "$soak" --nodes aab --calls 10000
  printed 'none wrong'
}

test_a_random_mix_is_right_in_pinned_memory() {
  exits_with 0 "$soak" --ranks 3 --mapping pinned --calls 10000
  printed 'none wrong'
}

test_a_random_mix_is_right_on_a_gpu() {
  nvidia-smi --list-gpus &>/dev/null || skip "no GPU"
  exits_with 0 "$soak" --backend cuda --calls 2000
  printed 'none wrong'
}

# Seven runs aim at each kind of call once, and fourteen with both a kill and a stop.
struck_amid_every_kind() {
  local kind
  for kind in all-to-alls sends 'exchanges for experts' 'calls of sub-groups'; do
    printed "^[1-9][0-9]* struck amid $kind"
  done
}

test_survivors_name_a_rank_that_is_struck_at_any_moment() {
  exits_with 0 "$soak" --ranks 3 --faults 14
  printed '^14 runs.*: 0 went wrong, 0 things left behind'
  struck_amid_every_kind
}

test_survivors_on_other_nodes_name_it_too() {
  need_ucx
  exits_with 0 "$soak" --nodes aab --faults 7
  printed '^7 runs.*: 0 went wrong, 0 things left behind'
  struck_amid_every_kind
}

recovered_from_every_kind() {
  local kind
  printed "^$1 recoveries.*: none wrong"
  for kind in kill stop mismatch abort; do
    printed "^$kind .*[1-9]"
  done
}

test_one_job_recovers_from_strikes_of_every_kind_and_leaks_nothing() {
  exits_with 0 "$soak" --ranks 3 --recoveries 50
  recovered_from_every_kind 50
  printed '^  descriptors '
}

test_it_recovers_across_nodes() {
  need_ucx
  exits_with 0 "$soak" --nodes aab --recoveries 20
  recovered_from_every_kind 20
}

test_it_recovers_in_pinned_memory() {
  exits_with 0 "$soak" --mapping pinned --recoveries 20
  recovered_from_every_kind 20
}

test_recoveries_fail_with_a_rank_and_are_refused_under_mps_or_nccl() {
  USERBUFFERS_MAX_BLOCKS=many exits_with 1 "$soak" --recoveries 1
  printed '^round 1 .* went wrong: rank . .* ended with status 1'
  CUDA_MPS_PIPE_DIRECTORY=. exits_with 1 "$soak" --backend cuda --recoveries 1
  printed 'MPS'
  exits_with 2 "$soak" --mapping nccl --recoveries 1
  printed '^--recoveries needs'
}

test_a_rank_that_fails_or_a_bad_flag_fails_the_run() {
  USERBUFFERS_MAX_BLOCKS=many exits_with 1 "$soak" --calls 10
  printed 'rank 1 failed after 0 calls: .*USERBUFFERS_MAX_BLOCKS'
  exits_with 2 "$soak" --nodes ba
  printed '^--nodes'
}

run_tests Soak
