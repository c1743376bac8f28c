#!/usr/bin/env bash
# ub-info, ub-bench and the examples, as users run them. Takes the build directory.
# shellcheck source=tests/programs/harness.sh
source "$(dirname "$0")/harness.sh"
build=$(realpath "$1")
info=$build/src/tools/ub-info
bench=$build/bench/ub-bench
export OMPI_MCA_odls_base_sigkill_timeout=0 # Else mpirun lingers for 2 s after each failure.

# A GPU that fails the check is no reason to skip.
need_gpu() { [[ $("$info" --check 2>&1) != *'backend: host'* ]] || skip "no GPU"; }

test_the_example_checks_and_prints_its_sum() {
  exits_with 0 ranks 3 "$build/examples/all_reduce"
  printed 'sum over 3 ranks: 0 6 12 18' 'right on every rank'
}

test_the_c_example_drives_three_ranks() {
  exits_with 0 "$build/examples/three_ranks"
  printed '3 ranks on .*: all 100000 sums are right'
}

test_the_example_of_a_users_kernel_checks_its_result() {
  need_gpu
  exits_with 0 "$build/examples/own_kernel"
  printed 'right on every rank'
}

test_the_mlp_example_runs_two_stages_side_by_side() {
  need_gpu
  [[ -x $build/examples/mlp_block ]] || skip "no cuBLASLt"
  exits_with 0 ranks 4 "$build/examples/mlp_block"
  printed '2 stages of 2 ranks: right on every rank'
}

test_the_allocation_bench_times_both_populations() {
  exits_with 0 "$build/bench/ub-allocation-bench"
  printed '^ +100( +[0-9.]+){3}$' '^ +100000( +[0-9.]+){3}$'
}

test_the_sleep_bench_checks_a_hundred_sleeps() {
  USERBUFFERS_HEAP_SIZE=4M exits_with 0 ranks 2 "$build/bench/ub-sleep-bench"
  printed '100 sleeps of 2 ranks, with right sums' '^  in the last sleep( +[0-9.]+){3}$'
}

test_the_survivors_of_the_recovery_example_carry_on() {
  exits_with 0 "$build/examples/recovery"
  printed '^step 0: 10$' '^rank 2 has died' '^step 5: 7$' '^step 9: 7$' '3 of 4 workers finished'
}

test_the_log_tells_what_each_rank_chose_and_did() {
  USERBUFFERS_LOG=info exits_with 0 "$build/examples/recovery"
  printed '^userbuffers\[rank 3\]: reserved segment 0, of 1 MiB' '^mapping: ipc' \
    '^userbuffers\[rank 1\]: a communicator has failed: rank 2 has died'
  if grep ': packet' <<<"$output"; then fail "those are for the next level"; fi
  USERBUFFERS_LOG=calls USERBUFFERS_BACKEND=host exits_with 0 "$info" --check
  printed '^userbuffers\[rank 1\]: all_reduce\(count 7, f32, sum, tag 0\): packet, grid 1$' \
    'count 4096.*: two-shot, grid 1$' 'count 4096.*: two-shot, grid 1, staged$'
}

test_a_profiler_sees_a_range_for_each_call() {
  local profiler=$build/tests/libnvtx_printer.so
  [[ -f $profiler ]] || skip "no NVTX"
  NVTX_INJECTION64_PATH=$profiler USERBUFFERS_BACKEND=host exits_with 0 "$info" --check
  (($(grep -c '^begin all_reduce$' <<<"$output") == 12 && $(grep -c '^end$' <<<"$output") == 12)) ||
    fail "not 6 ranges on each of 2 ranks:" "$output"
}

test_the_loading_example_shows_its_progress_and_any_error() {
  head -c 1000003 /dev/urandom >'a fïle'
  exits_with 0 ranks 3 "$build/examples/load_file" 'a fïle'
  printed 'loading: 100%' '1000003 bytes are in 1 regions on each of 3 ranks'
  exits_with 1 ranks 2 "$build/examples/load_file" missing
  printed 'cannot open "missing": No such file'
}

test_the_read_bench_times_and_checks_each_way() {
  head -c 9000001 /dev/urandom >file
  exits_with 0 "$build/bench/ub-read-bench" file
  printed '^  userbuffers( +[0-9.]+){4}$' 'speed-up over a plain read'
}

test_info_shows_the_build_the_libraries_and_each_setting() {
  USERBUFFERS_HEAP_SIZE=64m USERBUFFERS_TIMOUT=1s exits_with 0 "$info"
  printed '^userbuffers [0-9]+\.[0-9]+' 'CUDA driver' NCCL UCX cuFile \
    'USERBUFFERS_HEAP_SIZE.*64m' 'USERBUFFERS_TIMEOUT.*300s' 'TIMOUT.*USERBUFFERS_TIMEOUT'
}

test_a_failed_job_sends_no_help_text_through_an_mpirun_that_may_crash_on_it() {
  [[ $(mpirun --version) =~ \((Open\ MPI|OpenRTE)\)\ [0-4]\. ]] || skip "not Open MPI 4 or older"
  USERBUFFERS_TUNING_TABLE=lost exits_with 1 ranks 2 "$bench" all_reduce
  printed 'cannot load the tuning table "lost"'
  [[ $output != *MPI_ABORT* ]] || fail "$output"
}

test_info_under_mpirun_says_what_was_chosen_and_why() {
  USERBUFFERS_BACKEND=host exits_with 0 ranks 2 "$info"
  printed 'rank: 0 of 2' 'rank: 1 of 2' 'backend: host \(.*asked for' 'mapping: ipc'
}

test_info_check_needs_no_launcher() {
  exits_with 0 "$info" --check
  printed 'check passed'
}

test_info_check_fails_with_the_cause() {
  USERBUFFERS_HEAP_SIZE=lots exits_with 1 "$info" --check
  printed 'USERBUFFERS_HEAP_SIZE.*lots'
  USERBUFFERS_BACKEND=cuda CUDA_VISIBLE_DEVICES='' exits_with 1 "$info" --check
  printed 'cuda'
}

test_bench_prints_the_columns_of_nccl_tests_for_every_type_and_op() {
  exits_with 0 ranks 3 "$bench" all_reduce -b 8 -e 80K -f 100 -d all -o all -n 1 -w 0
  printed 'size +count +type +redop +root +time +algbw +busbw +#wrong' \
    '^ +80000 +40000 +bfloat16 +avg +-1( +[0-9.]+){3} +0( +[0-9.]+){3} +0$' 'values : 0 OK'
  printed '^ +800 +800 +f8e5m2 +mulsum ' '^ +800 +100 +uint64 +prod '
  # The six types of integers have no mulsum.
  (($(grep -cv '^#' <<<"$output") == 3 * (6 * 6 + 6 * 5))) || fail "not 198 rows:" "$output"
}

test_bench_and_mpi_agree_on_products_of_every_type() {
  compared_on_host 1.333 all_reduce --sizes 70000 -d all -o prod
  printed '^# +70000 +int8 +prod( +[0-9.]+){4}$' '^# +70000 +f8e4m3 +prod +[0-9.]+ +- '
}

test_bench_compares_with_mpi_and_writes_json() {
  USERBUFFERS_BACKEND=host exits_with 0 ranks 4 "$bench" all_reduce -b 1K -e 3K -i 1K -n 2 \
    --compare --outside-heap --json 'résult s.json'
  printed 'userbuffers +mpi +copy +speed-up' 'in-place speed-up: geometric mean' \
    'out-of-place speed-up over MPI: geometric mean'
  python3 - <<'PYTHON'
import json, statistics
report = json.load(open("résult s.json", encoding="utf-8"))
assert (report["format_version"], report["ranks"]) == (1, 4), report
assert (report["memory"], report["outside_heap"]) == ("ordinary", True), report
assert [row["size"] for row in report["rows"]] == [1024, 2048, 3072], report
results = report["rows"][0]["results"]
assert list(results) == ["userbuffers", "mpi", "copy"], results
assert results["mpi"]["in_place"]["wrong"] == report["wrong"] == 0, results
ours = results["userbuffers"]["out_of_place"]
assert abs(ours["algbw_gb_s"] * ours["time_us"] - 1.024) < 1e-6, ours
assert abs(ours["busbw_gb_s"] / ours["algbw_gb_s"] - 1.5) < 1e-6, ours
def time(row, name):
    return row["results"][name]["out_of_place"]["time_us"]
ratios = [time(row, "mpi") / time(row, "userbuffers") for row in report["rows"]]
assert list(report["speed_up_over"]) == ["mpi"], report
summary = report["speed_up_over"]["mpi"]["out_of_place"]
assert abs(summary["geometric_mean"] / statistics.geometric_mean(ratios) - 1) < 1e-9, summary
assert summary["least"] == min(ratios), summary
assert [row["speed_up_over"]["mpi"]["out_of_place"] for row in report["rows"]] == ratios, report
assert report["speed_up"] == report["speed_up_over"]["mpi"], report
PYTHON
}

test_bench_replays_graphs() {
  need_gpu
  exits_with 0 ranks 2 "$bench" all_reduce -b 1K -e 4M -f 64 -d bfloat16 -G 2 -n 2
  printed '2 graph replays of 2 calls' 'values : 0 OK'
}

# The times and bandwidths of both placements, with nothing wrong.
all_right='( +[0-9.]+){3} +0( +[0-9.]+){3} +0$'
# The same where there is no in-place form.
right_out_of_place='( +[0-9.]+){3} +0( +N/A){4}$'

# compared_on_host BUS_FACTOR COLLECTIVE FLAGS...: on 3 ranks, with every implementation right.
compared_on_host() {
  USERBUFFERS_BACKEND=host exits_with 0 ranks 3 "$bench" "${@:2}" -n 1 -w 0 --compare -J out.json
  printed 'userbuffers +mpi +copy +speed-up' 'values : 0 OK'
  python3 - "$1" <<'PYTHON'
import json, sys
report = json.load(open("out.json"))
row = report["rows"][-1]
has_in_place = report["collective"] not in ("all_to_all", "all_to_all_v", "sendrecv")
placement = "in_place" if has_in_place else "out_of_place"
for name in "userbuffers", "mpi":
    assert (row["results"][name]["in_place"] is not None) == has_in_place, row
    timing = row["results"][name][placement]
    assert timing["wrong"] == 0, row
    assert abs(timing["busbw_gb_s"] / timing["algbw_gb_s"] - float(sys.argv[1])) < 1e-3, row
assert row["speed_up"][placement] > 0, row
PYTHON
}

test_bench_scatters_parts_that_are_multiples_of_16_bytes() {
  compared_on_host 0.667 reduce_scatter -b 4 -e 400000 -f 100 -d all -o max
  printed "^ +0 +0 +half +max +-1$all_right" "^ +384 +32 +float +max +-1$all_right"
  compared_on_host 0.667 reduce_scatter -b 1M -e 1M
}

test_bench_gathers_every_type() {
  compared_on_host 0.667 all_gather -b 40 -e 400000 -f 100 -d all
  printed "^ +399984 +66664 +bfloat16 +none +-1$all_right"
}

test_bench_gathers_unequal_rows_and_fewer_rows_than_ranks() {
  compared_on_host 0.667 all_gather_rows --hidden 25 --sizes 40,200,100000 -d all
  printed 'redop +rows +time' MPI_Allgatherv "^ +200 +25 +double +none +1$all_right" \
    "^ +200 +100 +half +none +4$all_right" "^ +100000 +25000 +float +none +1000$all_right"
  (($(grep -cv '^#' <<<"$output") == 2 * 12 + 4)) || fail "not 28 rows:" "$output"
}

test_bench_broadcasts_from_each_root() {
  compared_on_host 1 broadcast -b 6 -e 600000 -f 100 -d half -r all
  printed "^ +6 +3 +half +none +0$all_right" "^ +60000 +30000 +half +none +2$all_right"
}

test_bench_reduces_gathers_and_scatters_with_each_root() {
  compared_on_host 1 reduce -b 4 -e 400000 -f 100 -o max -r all
  printed MPI_Reduce "^ +40000 +10000 +float +max +2$all_right"
  compared_on_host 0.667 gather -b 48 -e 480000 -f 100 -d half -r all
  printed MPI_Gather "^ +480000 +80000 +half +none +1$all_right"
  compared_on_host 0.667 scatter -b 48 -e 480000 -f 100 -d half -r all
  printed MPI_Scatter "^ +48 +8 +half +none +2$all_right"
}

test_bench_exchanges_a_part_with_every_rank() {
  compared_on_host 0.667 all_to_all -b 4 -e 4000000 -f 100 -d half
  printed 'MPI_Alltoall of' "^ +0 +0 +half +none +-1$right_out_of_place" \
    "^ +3999984 +666664 +half +none +-1$right_out_of_place"
  [[ $output != *'in-place: microseconds'* ]] || fail "$output"
}

test_bench_sends_around_a_ring_of_any_length() {
  compared_on_host 1 sendrecv --sizes 0,6,3000002 -d half --outside-heap
  printed MPI_Sendrecv "^ +3000002 +1500001 +half +none +-1$right_out_of_place"
  local count
  for count in 1 2; do
    USERBUFFERS_BACKEND=host exits_with 0 ranks "$count" "$bench" sendrecv --sizes 1M -n 3 \
      --rotate 2 --compare
    printed 'values : 0 OK'
    awk '!/^#/ { row = $8 } /Avg bus/ { mean = $NF } END { exit (row - mean) ^ 2 > 0.001 }' \
      <<<"$output" || fail "the mean of one row is not that row:" "$output"
  done
}

# At 32 bytes, one rank's part is empty.
test_bench_checks_uneven_and_empty_parts() {
  local sizes=(--sizes '0,40,1000,2000000')
  compared_on_host 0.833 all_to_all_v "${sizes[@]}" -d half
  printed MPI_Alltoallv "^ +32 +16 +half +none +-1$right_out_of_place"
  compared_on_host 0.667 all_gather_v "${sizes[@]}" -d double
  printed MPI_Allgatherv "^ +992 +124 +double +none +-1$all_right"
  compared_on_host 0.667 reduce_scatter_v "${sizes[@]}" -o min
  printed 'MPI_Reduce_scatter of' "^ +2000000 +500000 +float +min +-1$all_right"
}

test_bench_dispatches_and_combines_tokens() {
  export USERBUFFERS_BACKEND=host
  exits_with 0 ranks 2 "$bench" moe -b 14K -e 224K -f 4 -d bfloat16 -n 2 -w 0
  printed 'hidden 7168, top-8 of 256 experts' 'redop +rows +time' 'values : 0 OK' \
    "^ +14336 +7168 +bfloat16 +sum +1$right_out_of_place" \
    "^ +229376 +114688 +bfloat16 +sum +16$right_out_of_place"
  # Most of these tokens miss a rank, and the ranks have different numbers of experts.
  exits_with 0 ranks 3 "$bench" moe --hidden 25 --experts 7 --top-k 2 --sizes 60,20000 -d all \
    -n 2 -w 0 --compare --outside-heap -J out.json
  printed 'MPI_Allgather and MPI_Reduce_scatter_block' 'userbuffers +mpi +speed-up' 'values : 0 OK'
  python3 - <<'PYTHON'
import json
report = json.load(open("out.json"))
assert [report[key] for key in ("collective", "hidden", "experts", "top_k")] == ["moe", 25, 7, 2]
assert [row["rows"] for row in report["rows"]] == [200] + 2 * [1, 400], report
timed = [row["results"]["mpi"]["out_of_place"] for row in report["rows"]]
assert timed[0]["wrong"] == 0 and timed[1:] == 4 * [None], timed
assert abs(timed[0]["busbw_gb_s"] / timed[0]["algbw_gb_s"] - 4) < 1e-6, timed
PYTHON
}

test_bench_times_a_barrier_in_one_row() {
  USERBUFFERS_BACKEND=host exits_with 0 ranks 3 "$bench" barrier -n 2 --compare
  printed '^ +0 +0 +none +none +-1( +[0-9.]+){3} +0( +N/A){4}$' MPI_Barrier 'barrier speed-up'
  (($(grep -cv '^#' <<<"$output") == 1)) || fail "not one row:" "$output"
}

norm_variants=(
  '--quantize none --sharded-residual'
  '--quantize fp8-static --outside-heap'
  '--quantize fp8-per-token'
  '--quantize fp8-per-group --scale-layout column-major'
  '--quantize nvfp4 --scale-layout swizzled --sharded-residual'
)

test_bench_checks_the_norm_under_each_quantisation() {
  local flags
  for flags in "${norm_variants[@]}"; do
    # shellcheck disable=SC2086 # The words are meant to split.
    USERBUFFERS_BACKEND=host exits_with 0 ranks 3 "$bench" all_reduce_rms_norm --hidden 384 \
      -b 1000 -e 144000 -f 12 -d all -n 1 -w 0 --compare -J out.json $flags
    printed 'redop +rows +time' "^ +143616 +71808 +bfloat16 +sum +187$all_right" 'values : 0 OK' \
      'no norm kernel'
  done
  python3 - <<'PYTHON'
import json
report = json.load(open("out.json"))
assert (report["hidden"], report["quantize"], report["sharded_residual"]) == (384, "nvfp4", True)
assert [row["rows"] for row in report["rows"]] == [7, 93] + 2 * [1, 15, 187], report
assert report["speed_up_over_unfused"] == {"out_of_place": None, "in_place": None}, report
PYTHON
}

test_bench_replays_each_collective() {
  need_gpu
  local collective
  for collective in reduce_scatter all_gather all_gather_rows broadcast reduce gather scatter barrier \
    all_to_all all_to_all_v sendrecv moe all_gather_v reduce_scatter_v; do
    exits_with 0 ranks 2 "$bench" "$collective" -b 1K -e 4M -f 4096 -G 1 -n 2 -w 1 --compare
    printed 'values : 0 OK'
  done
}

test_bench_compares_the_norm_with_its_own_kernel() {
  need_gpu
  local flags
  for flags in "${norm_variants[@]}"; do
    # shellcheck disable=SC2086 # The words are meant to split.
    exits_with 0 ranks 2 "$bench" all_reduce_rms_norm --hidden 2944 -b 12K -e 3M -f 256 -d all \
      -G 1 -n 1 -w 1 --compare $flags
    printed 'values : 0 OK' 'in-place speed-up over unfused: geometric mean'
  done
}

test_bench_rotates_buffers_and_gives_the_tail_and_the_start_up() {
  USERBUFFERS_BACKEND=host exits_with 0 ranks 2 "$bench" all_gather --sizes 5000,1K,1K --rotate 3 \
    -n 3 --batches 100 --kernel-between --compare -J out.json
  printed 'start-up: [0-9.]+ ms, and [0-9.]+ MiB' '99th percentile' 'values : 0 OK'
  python3 - <<'PYTHON'
import json
report = json.load(open("out.json"))
assert [row["size"] for row in report["rows"]] == [1024, 4992], report
ours = report["rows"][0]["results"]["userbuffers"]["in_place"]
assert ours["p99_us"] >= ours["time_us"] > 0, ours
assert (report["rotate"], report["batches"], report["kernel_between"]) == (3, 100, True), report
assert report["start_up_ms"] > 0 and report["fixed_memory_bytes"] > 1 << 20, report
PYTHON
}

test_bench_compares_after_a_kernel_unless_told_otherwise() {
  local line
  for line in 'nothing:' 'kernel:--compare' 'nothing:--compare --back-to-back' \
    'kernel:--kernel-between'; do
    # shellcheck disable=SC2086 # The words are meant to split.
    USERBUFFERS_BACKEND=host exits_with 0 ranks 2 "$bench" all_reduce --sizes 1K -n 1 -J out.json ${line#*:}
    python3 - "${line%%:*}" "$output" <<'PYTHON'
import json, sys
report, before = json.load(open("out.json")), sys.argv[1]
assert (report["before_call"], report["kernel_between"]) == (before, before == "kernel"), report
assert ("includes a small kernel" in sys.argv[2]) == (before == "kernel"), sys.argv[2]
PYTHON
  done
  exits_with 2 ranks 1 "$bench" all_reduce --back-to-back --kernel-between
  printed 'excludes --back-to-back'
  USERBUFFERS_BACKEND=host exits_with 1 ranks 1 "$bench" all_reduce --gemm-between
  printed '--gemm-between needs the cuda backend'
}

test_a_gemm_before_each_call_leaves_the_results_right() {
  need_gpu
  [[ -e $bench.p/cublas_gemm.cpp.o ]] || skip "no cuBLAS"
  exits_with 0 ranks 2 "$bench" all_reduce_rms_norm --sizes 8K,1M -d bfloat16 -G 1 -n 2 --gemm-between
  printed 'includes a GEMM' 'gemm: bf16, rows x 2048 times 2048 x 4096' 'values : 0 OK'
}

test_bench_leaves_out_the_peers_that_it_is_told_to() {
  USERBUFFERS_BACKEND=host exits_with 0 ranks 2 "$bench" all_reduce --sizes 1K -n 1 --compare \
    --without vllm,mpi --hidden 128
  printed 'userbuffers +copy +speed-up'
  exits_with 2 ranks 1 "$bench" all_reduce --compare --without gloo
  printed '^--without: gloo'
  exits_with 2 ranks 1 "$bench" all_reduce --without mpi
  printed 'requires --compare'
}

test_bench_compares_with_the_kernels_of_engines() {
  need_gpu
  local call flags=(--sizes '8K,1M' -d bfloat16 -G 1 -n 2 -w 1 --compare --without nccl)
  exits_with 0 ranks 3 "$bench" all_reduce "${flags[@]}"
  [[ $output != *flashinfer_include_dir* ]] || skip "no headers of FlashInfer"
  printed 'vllm: not timed: .*2, 4 and 8 ranks'
  for call in 'all_reduce --rotate 2' all_reduce_rms_norm{,' --quantize fp8-static'}; do
    # shellcheck disable=SC2086 # The words are meant to split.
    exits_with 0 ranks 2 "$bench" $call "${flags[@]}"
    printed 'values : 0 OK' 'out-of-place speed-up over vLLM: ' 'over the better of FlashInfer and vLLM'
    [[ $output == *'needs a GPU and a build for sm_90'* ]] || printed 'in-place speed-up over FlashInfer: '
  done
}

test_bench_says_that_the_host_maps_no_registered_memory() {
  local collective
  for collective in all_reduce all_reduce_rms_norm; do
    USERBUFFERS_BACKEND=host exits_with 0 ranks 2 "$bench" "$collective" --sizes 16K,1M -n 1 \
      --registered -J out.json
    printed 'with registered inputs' 'registered memory: not mapped' 'values : 0 OK'
  done
  output=$(<out.json)
  printed '"memory": "registered"' '"outside_heap": true'
  exits_with 2 ranks 1 "$bench" all_reduce --registered --outside-heap
  printed 'excludes --registered'
}

test_bench_maps_registered_memory_on_a_gpu() {
  need_gpu
  exits_with 0 ranks 2 "$bench" all_reduce --sizes 16K,4M -G 1 -n 2 --rotate 2 --registered
  printed 'values : 0 OK'
  [[ $output != *'not mapped'* ]] || fail "$output"
}

tunes() { USERBUFFERS_BACKEND=host exits_with "$1" ranks "$2" "$bench" tune "$3" -n 1 --batches 1; }

test_tune_adds_a_section_that_such_a_job_then_follows() {
  printf '%s\n' 'tuning_table_version = 1' '[9 ranks on the host]' '# Mine.' \
    'packets_up_to.broadcast = 1K' '[2 ranks on the host]' 'checksum = none' >kept
  chmod 640 kept
  ln -s kept 'a tâble'
  export USERBUFFERS_TUNING_TABLE='a tâble'
  tunes 0 2 'a tâble'
  printed '^ +all_reduce +1048576( +[0-9.]+){2}$' '^# all_reduce_rms_norm: packets up to'
  [[ -L 'a tâble' && $(stat -c %a kept) == 640 && $(echo *) == 'a tâble kept' ]] || fail "$(ls -l)"
  output=$(<kept)
  printed '^# Mine' '^packets_up_to.broadcast = 1 KiB$' '^checksum = [0-9a-f]{16}$'
  (($(grep -c '^\[' kept) == 2 && $(grep -c ^packets_up_to kept) == 9)) || fail "$output"

  export USERBUFFERS_BACKEND=host
  USERBUFFERS_LOG=info exits_with 0 ranks 2 "$bench" barrier
  printed 'rank 1.*tuned for \[2 ranks on the host\]'
  exits_with 0 ranks 3 "$bench" barrier
  printed 'warning: the tuning table "a tâble" has no section \[3 ranks on the host\]'
}

test_tune_measures_a_gpu_under_the_heading_that_the_library_looks_for() {
  need_gpu
  exits_with 0 ranks 2 "$bench" tune table -n 1 --batches 1
  USERBUFFERS_TUNING_TABLE=table USERBUFFERS_LOG=info exits_with 0 ranks 2 "$bench" barrier
  printed 'tuned for \[2 ranks on [12] x '
}

test_tune_refuses_before_it_measures_and_changes_nothing() {
  echo 'my notes' >notes
  tunes 1 2 notes
  printed '"notes": line 1: "my notes" is not'
  if grep 'Tuning for' <<<"$output"; then fail "it measured"; fi
  tunes 1 2 missing/table
  printed '"missing/table" failed: No such file'
  tunes 1 1 table
  printed 'one rank has nothing to tune'
  tunes 2 1 none
  [[ $(<notes) == 'my notes' && $(echo *) == notes ]] || fail "$(ls -l)"
}

test_bench_refuses_flags_that_do_not_fit_the_collective() {
  local line words
  for line in 'all_reduce -r 0' 'all_reduce --hidden 8' 'all_gather -o max' 'broadcast -r 1' \
    'barrier --rotate 2' 'all_reduce --rotate 21' 'all_reduce --sizes 1K,x' \
    all_reduce_rms_norm\ {'-d double','-e 1K','--quantize int8','--scale-layout swizzled'} \
    all_gather_rows\ {'-e 1K','--quantize nvfp4'} \
    moe\ {'-d double','-o max','-e 1K','--top-k 9 --experts 8','--top-k 65','--rotate 2'} \
    moe\ {--registered,'-e 8M --hidden 1'} 'all_to_all --experts 8' 'sendrecv -r 0' \
    'all_reduce_rms_norm --hidden 24 --quantize nvfp4'; do
    read -ra words <<<"$line"
    exits_with 2 ranks 1 "$bench" "${words[@]}"
    printed "^${words[1]}: "
  done
}

test_bench_refuses_quantisations_that_it_cannot_check() {
  exits_with 2 ranks 1 "$bench" all_reduce_rms_norm --quantize mxfp8
  printed '^--quantize: mxfp8 is in the library, but the benchmark has no'
  exits_with 2 ranks 1 "$bench" all_reduce_rms_norm --quantize fp8-per-group --scale-layout packed
  printed '^--scale-layout: packed is in the library, but the benchmark has no'
}

test_bench_refuses_bad_flags_by_name() {
  exits_with 2 ranks 1 "$bench" all_of_it
  printed all_of_it
  local flags
  for flags in '-b 1X' '-b 2K -e 1K' '-d float8' '-o xor' '-o mulsum -d int8' '--iters 0' '--ngpus 2' '-i 0'; do
    # shellcheck disable=SC2086 # The words are meant to split.
    exits_with 2 ranks 1 "$bench" all_reduce $flags
    printed "${flags%% *}"
  done
  USERBUFFERS_BACKEND=host exits_with 1 ranks 1 "$bench" all_reduce -G 1
  printed '-G needs the cuda backend'
  exits_with 1 ranks 1 "$bench" all_reduce --json missing/out.json
  printed 'missing/out.json'
}

run_tests Tools
