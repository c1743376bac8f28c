#!/usr/bin/env bash
# On one GPU a flag of too narrow a scope works, so this reads the compiled kernels.
# Takes the build directory.
# shellcheck source=tests/programs/harness.sh
source "$(dirname "$0")/harness.sh"
build=$(realpath "$1")

# Prints what is wrong with a file, and fails if anything is.
audit() {
  awk '
    function complain(what) { print FILENAME ": " kernel ": " what; bad = 1 }
    function end_kernel() {
      if (kernel ~ /^_Z.*(packet|two_shot|cross|ring)/) {
        ++kernels
        if (!loads || !stores) complain("it has no load or no store of system scope")
      }
      loads = stores = 0
    }
    /\.(entry|func) / { end_kernel(); kernel = "a function" }
    match($0, /\.entry [^(]*/) { kernel = substr($0, RSTART + 7, RLENGTH - 7) }
    /ld\.(relaxed|acquire)\.sys/ { loads = 1 }
    /st\.(relaxed|release)\.sys/ { stores = 1 }
    /(ld|st)\.(relaxed|acquire|release)|[^_a-z](fence|membar)\./ && !/\.sys/ { complain($0) }
    END { end_kernel(); if (!kernels) complain("there are no kernels"); exit bad }' "$1"
}

ptx_of() { find "$build" -name "$1*.ptx" | grep . || fail "no PTX of $1"; }

test_every_flag_and_fence_has_system_scope() {
  local name files file
  for name in {reduce,packet_reduce,gather,norm,crossing}_kernels gpu; do
    files=$(ptx_of "$name")
    while read -r file; do exits_with 0 audit "$file"; done <<<"$files"
  done
}

test_a_narrower_scope_or_a_plain_access_is_found() {
  local change
  for change in '0,/st.relaxed.sys/s//st.relaxed.gpu/' '0,/fence.acq_rel.sys/s//fence.acq_rel.gpu/' \
    's/membar.sys/membar.gl/; s/fence.sc.sys/fence.sc.gpu/' 's/ld\.\(relaxed\|acquire\)\.sys/ld/'; do
    sed "$change" "$(ptx_of gather_kernels | tail -n 1)" >changed.ptx
    exits_with 1 audit changed.ptx
  done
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

run_tests Ptx
