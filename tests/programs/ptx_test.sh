#!/usr/bin/env bash
# On one GPU a flag works with too narrow a scope, or with no fence, so this reads the compiled
# kernels. Takes the build directory.
# shellcheck source=tests/programs/harness.sh
source "$(dirname "$0")/harness.sh"
build=$(realpath "$1")

# Prints what is wrong with a file, and fails if anything is. Each function is judged by its own
# instructions, without those of the functions that it calls.
audit() {
  awk '
    function complain(what) { print FILENAME ": " name ": " what; bad = 1 }
    function need(what) { if (!(what in has)) complain("it has no " what) }
    function end_function() {
      is_local = name ~ /LocalNormKernel|FinalizeKernel|TwoNormsKernel/ # They have no peer.
      is_collective = is_kernel && name ~ /within_node|across_nodes/
      is_ring = is_kernel && name ~ /4ring/ # A kernel with Peers::barrier, in tests/support/gpu.cu.
      if (is_collective || is_ring) {
        ++kernels
        if (name !~ /FinalizeKernel|TwoNormsKernel/) need("load of system scope")
        if (!is_local) need("store of system scope")
      }
      # With dependent launch, a kernel starts before its input has been written.
      if (is_collective && architecture >= 90) need("wait for the kernel before")
      # A packet carries its own stamp. These announce data, or a fault, by a flag.
      if (is_ring || (is_kernel ? name ~ /RoundsKernel|across_nodes/ : has_body && name ~ /give_up/)) {
        need("acquire"); need("store after a fence")
      }
      # This one is also the barrier, which publishes what earlier kernels stored.
      if (is_kernel && name ~ /GatherPacketSteps/) need("store after a fence")
      split("", has); has_body = is_fenced = 0
    }
    /^\.target / { architecture = substr($2, 4) + 0 }
    /\.(entry|func) / {
      end_function()
      is_kernel = /\.entry /
      name = $NF; sub(/\(.*/, "", name)
    }
    /^\{/ { has_body = 1 }
    /ld\.(relaxed|acquire)\.sys/ { has["load of system scope"] }
    /ld\.acquire\.sys/ { has["acquire"] }
    /(fence\.(acq_rel|sc)|membar)\.sys/ { is_fenced = 1 }
    /st\.(relaxed|release)\.sys/ {
      has["store of system scope"]
      if (is_fenced) has["store after a fence"]
    }
    /griddepcontrol\.wait/ { has["wait for the kernel before"] }
    /(ld|st)\.(relaxed|acquire|release)|[^_a-z](fence|membar)\./ && !/\.sys/ {
      complain("its scope is too narrow: " $0)
    }
    # Such a load assumes that nobody writes the memory while the kernel runs.
    /ld\.[a-z.]*nc\.|[^_a-z]ldu\./ { complain("it may read a stale copy: " $0) }
    END { end_function(); if (!kernels) complain("there are no kernels"); exit bad }' "$1"
}

ptx_of() { find "$build" -name "$1*.ptx" | grep . || fail "no PTX of $1"; }

test_every_kernel_orders_its_accesses_at_system_scope() {
  local name files file
  for name in {reduce_{packet,two_shot},gather,norm{,_one_shot,_residual,_internode},internode}_kernels \
    {local_norm,all_to_all,send_recv,moe,further}_kernels gpu; do
    files=$(ptx_of "$name")
    while read -r file; do exits_with 0 audit "$file"; done <<<"$files"
  done
}

# is_found NAME SED_SCRIPT COMPLAINT...: the audit finds a change to the PTX for the newest GPU.
is_found() {
  local original
  original=$(ptx_of "$1" | sort --version-sort | tail -n 1)
  sed -E "$2" "$original" >changed.ptx
  ! cmp --silent "$original" changed.ptx || fail "'$2' changes nothing"
  exits_with 1 audit changed.ptx
  printed "${@:3}"
}

test_a_narrower_scope_or_a_plain_access_is_found() {
  is_found gather_kernels '0,/st.relaxed.sys/s//st.relaxed.gpu/' 'too narrow'
  is_found gather_kernels '0,/fence.acq_rel.sys/s//fence.acq_rel.gpu/' 'too narrow'
  is_found gather_kernels 's/membar.sys/membar.gl/; s/fence.sc.sys/fence.sc.gpu/' 'too narrow'
  is_found gather_kernels 's/ld\.(relaxed|acquire)\.sys/ld/' 'no load of system scope'
}

test_a_missing_fence_is_found() {
  local change='/(fence\.[a-z_]+|membar)\.sys/d' complaint='it has no store after a fence'
  is_found gather_kernels "$change" {RoundsKernel,GatherPacketSteps,give_up}".*$complaint"
  is_found internode_kernels "$change" "across_nodes.*$complaint"
  is_found gpu "$change" "ring.*$complaint"
}

test_an_acquire_that_is_relaxed_is_found() {
  local change='s/ld\.acquire/ld.relaxed/' complaint='it has no acquire'
  is_found gather_kernels "$change" "RoundsKernel.*$complaint" "give_up.*$complaint"
  is_found internode_kernels "$change" "across_nodes.*$complaint"
  is_found gpu "$change" "ring.*$complaint"
}

test_a_load_through_the_read_only_cache_is_found() {
  is_found gather_kernels '0,/ld\.relaxed\.sys\.global\.v2/s//ld.global.nc.v2/' 'stale copy'
  is_found gather_kernels 's/ld\.(volatile\.)?global/ld.global.nc/' 'stale copy'
}

test_a_missing_wait_for_the_kernel_before_is_found() {
  ptx_of gather_kernels | xargs grep -qE '^\.target sm_(9.|[0-9]{3})' ||
    skip "dependent launch needs sm_90"
  local complaint='it has no wait for the kernel before'
  is_found gather_kernels '/griddepcontrol\.wait/d' "RoundsKernel.*$complaint" "Packet.*$complaint"
}

# For a larger stack, a first launch has the driver grow local memory. That waits for all of the
# context's kernels, of which one may be waiting for this launch.
test_no_kernel_outgrows_the_default_stack() {
  local cubin
  for cubin in "$build"/src/*.p/*_kernels*.cubin; do
    readelf -x .nv.info "$cubin" 2>/dev/null | cut -c14-48 | tr -d ' \n' |
      grep -oE '04120800.{16}' >>records || fail "$cubin has no stack sizes"
  done
  # Each is a tag, a symbol and the size, in little-endian words.
  sed -E 's/.{16}(..)(..)(..)(..)/0x\4\3\2\1/' records | xargs printf '%d\n' | sort -n >sizes
  local largest
  largest=$(tail -n 1 sizes)
  ((largest > 0 && largest <= 1024)) || fail "the largest stack has $largest bytes"
}

# All kernels ask for the same split of the cache into shared memory, which has to hold the largest.
test_no_kernel_outgrows_the_shared_memory_that_all_ask_for() {
  local limit largest
  limit=$(($(grep -oP 'cuda_shared_bytes = \K[^;]*' "$root/src/protocol/kernel.hpp")))
  largest=$(readelf --wide --sections "$build"/src/*.p/*_kernels*.cubin 2>/dev/null |
    awk '/\.nv\.shared\./ { sub(/.*NOBITS/, ""); print "0x" $3 }' | sort | tail -n 1)
  # From sm_90 on, the section includes the 1 KiB that the launcher adds as reserved.
  ((largest > 32768 && largest <= limit + 1024)) || fail "the largest has $((largest)) bytes"
}

run_tests Ptx
