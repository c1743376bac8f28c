#!/usr/bin/env bash
# ub-run as a command, and the ways in which a program's calls reach the stand-in or pass it by.
# Takes the build directory and, if the build has one, a Python with PyTorch.
# shellcheck source=tests/programs/harness.sh
source "$(dirname "$0")/../programs/harness.sh"

unset LD_LIBRARY_PATH # Meson points it at the mock.
export USERBUFFERS_BACKEND=host USERBUFFERS_HEAP_SIZE=0
build=$(realpath "$1")
python=${2:-}
ub_run=$build/src/tools/ub-run
preload=$build/src/adapters/nccl/libuserbuffers_preload.so
mock=$build/tests/stand_in/libnccl.so.2

exports_of() { nm --dynamic --defined-only --format=just-symbols "$1" | sort; }

# link_user FILE FOLDER: a library whose DT_RPATH leads to the NCCL in that folder.
link_user() {
  "${CXX:-c++}" -std=c++20 -shared -fPIC -I"$root/src" "$root/tests/stand_in/links_nccl.cpp" \
    -o "$1" "$2"/libnccl*.so.2 -Wl,--disable-new-dtags,-rpath,"$2"
}

# print_sums LIBRARY...: loads each outside the global scope, as Python loads an extension.
print_sums() {
  TMPDIR=$PWD exits_with 0 "$ub_run" --report python3 -c 'import ctypes, sys
for library in [ctypes.CDLL(path) for path in sys.argv[1:]]: library.print_sum()' "$@"
}

# Sets `nccl` to the folder of the real NCCL that came with PyTorch.
find_real_nccl() {
  [[ -n $python ]] || skip "this build has no PyTorch"
  nccl=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/nvidia/nccl
  [[ -f $nccl/lib/libnccl.so.2 ]] || skip "this PyTorch came with no NCCL"
}

test_it_becomes_the_program_and_keeps_what_is_preloaded() {
  # shellcheck disable=SC2016 # The inner shell expands them.
  LD_PRELOAD=libm.so.6 exits_with 7 "$ub_run" "$ub_run" -- sh -c 'echo "$LD_PRELOAD|$1"; exit 7' sh --help
  [[ $output == "libm.so.6:$preload|--help" ]] || fail "$output"
}

test_a_bad_command_line_or_setting_is_named() {
  exits_with 0 "$ub_run" --help
  printed '^Usage: ub-run'
  exits_with 125 "$ub_run"
  printed 'name a program'
  exits_with 125 "$ub_run" --fast true
  printed '--fast is no flag'
  exits_with 127 "$ub_run" ./missing
  printed 'cannot run ./missing: No such file'
  touch plain
  exits_with 126 "$ub_run" ./plain
  local name
  for name in TIMEOUT RUN_MAX_SIZE RUN_REPORT; do
    exits_with 125 env "USERBUFFERS_$name=plenty" "$ub_run" true
    printed "USERBUFFERS_$name is \"plenty\", but takes"
  done
  mkdir 'a b'
  cp "$preload" 'a b'
  LD_LIBRARY_PATH="$PWD/a b" exits_with 125 "$ub_run" true
  printed 'a path with no space or colon'
}

test_a_program_that_opens_nccl_is_carried_also_as_a_launchers_child() {
  carries_a_sum "$ub_run" "$mock"
  TMPDIR=$PWD exits_with 0 "$ub_run" --report timeout 60 python3 "$root/tests/stand_in/opens_nccl.py" "$mock"
  printed 'carried 2 calls'
}

test_a_library_gets_the_nccl_of_its_rpath_and_is_carried() {
  link_user user.so "$(dirname "$mock")"
  mkdir decoy
  touch decoy/libnccl.so.2
  LD_LIBRARY_PATH=$PWD/decoy print_sums ./user.so
  printed 'the sum is 3, and NCCL had 0 calls' 'carried 2 calls'
}

test_an_nccl_that_is_preloaded_too_is_carried() {
  link_user user.so "$(dirname "$mock")"
  for others in '' 'libm.so.6 '; do
    LD_PRELOAD=$others$mock print_sums ./user.so
    printed 'the sum is 3, and NCCL had 0 calls' 'carried 2 calls'
  done
}

test_a_library_with_a_second_nccl_keeps_that_one() {
  mkdir second
  sed 's/libnccl\.so\.2/libnccl2so.2/' "$mock" >second/libnccl2so.2 # This changes its SONAME.
  ln -s libnccl2so.2 second/libnccl2.so.2
  link_user first.so "$(dirname "$mock")"
  link_user second.so "$PWD/second"
  print_sums ./first.so ./second.so
  printed 'the sum is 3, and NCCL had 0 calls' 'the sum is 3, and NCCL had 2 calls' 'carried 2 calls'
}

test_every_call_goes_to_nccl_if_the_stand_in_cannot_load() {
  cp "$preload" .
  link_user user.so "$(dirname "$mock")"
  LD_LIBRARY_PATH=$PWD print_sums ./user.so
  printed 'the sum is 3, and NCCL had 2 calls' 'every call goes to NCCL, since .*stand_in'
}

test_a_look_up_finds_just_what_it_would_without_ub_run() {
  exits_with 0 "$ub_run" python3 -c 'import ctypes, sys
assert not hasattr(ctypes.CDLL(None), "ncclAllReduce"), "there is no NCCL yet"
nccl = ctypes.CDLL(sys.argv[1])
assert hasattr(nccl, "ncclOfALaterRelease") and not hasattr(nccl, "ncclPutSignal")
assert not hasattr(ctypes.CDLL(None), "ncclAllReduce"), "NCCL is not in the global scope"
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
assert hasattr(ctypes.CDLL(None), "ncclAllReduce")' "$mock"
}

test_another_preloaded_library_still_finds_the_next_definition() {
  cat >wrapper.cpp <<'CPP'
#include <dlfcn.h>
extern "C" int geteuid() {
  const auto next = reinterpret_cast<int (*)()>(dlsym(RTLD_NEXT, "geteuid"));
  return next == geteuid ? 0 : next() + 1;
}
CPP
  "${CXX:-c++}" -shared -fPIC wrapper.cpp -o wrapper.so -ldl
  exits_with 0 env LD_PRELOAD="$preload:$PWD/wrapper.so" id -u
  printed "^$((EUID + 1))$"
}

test_the_preloaded_library_needs_only_libc_and_exports_only_what_the_stand_in_has() {
  exits_with 0 readelf --dynamic "$preload"
  if grep NEEDED <<<"$output" | grep -vE 'lib(c|dl)\.so'; then fail "it links those"; fi
  exits_with 0 diff <(exports_of "$preload" | grep -vxE 'dlsym|ub_preload_path') \
    <(exports_of "${preload/preload/stand_in}" | sed 's/^ub_//')
  exits_with 0 exports_of "$preload"
  printed '^ncclAllReduce$'
}

# A call that reached NCCL unseen would lose its place in the order of calls.
test_every_function_of_the_real_nccl_that_takes_a_stream_is_taken_over() {
  find_real_nccl
  local names
  names=$(tr -d '\n' <"$nccl/include/nccl.h" | grep -oP '\bnccl\w+(?=\([^()]*cudaStream_t[^()]*\);)' | sort -u)
  [[ $names == *ncclAllReduce* ]] || fail "nccl.h was not understood"
  exits_with 0 comm -23 <(echo "$names") <(exports_of "$preload")
  [[ -z $output ]] || fail "these are not taken over:" "$output"
}

test_every_symbol_of_the_real_nccl_binds_and_its_errors_come_through() {
  find_real_nccl
  exports_of "$nccl/lib/libnccl.so.2" >symbols
  exports_of "$preload" >taken
  exits_with 0 "$ub_run" --report "$python" - "$nccl/lib/libnccl.so.2" <<'PYTHON'
import ctypes, sys
nccl = ctypes.CDLL(sys.argv[1])
symbols, taken = (set(open(name).read().split()) for name in ("symbols", "taken"))
address = lambda name: ctypes.cast(getattr(nccl, name), ctypes.c_void_p).value
for name in symbols:
    if "p" + name in symbols:
        assert (address(name) != address("p" + name)) == (name in taken), name
    else:
        assert address(name) and name not in taken, name
for name in taken - symbols - {"dlsym"}:  # Such as ncclCommSuspend, in an older NCCL.
    assert not hasattr(nccl, name), name
INVALID_ARGUMENT, INVALID_USAGE = 4, 5
assert nccl.ncclGroupStart() == 0
assert nccl.ncclAllReduce(None, None, None, 0, 0, None, None) == INVALID_ARGUMENT
assert nccl.ncclGroupEnd() == INVALID_ARGUMENT
assert nccl.ncclGroupEnd() == INVALID_USAGE
nccl.ncclGetLastError.restype = ctypes.c_char_p
print(nccl.ncclGetLastError(None).decode())
PYTHON
  printed 'not in a group call' 'carried 0 calls.* and forwarded 1$'
}

# Only a look-up of a name that is taken over would load the stand-in.
test_the_librarys_own_use_of_nccl_passes_the_stand_in_by() {
  find_real_nccl
  grep -q 'UB_WITH_NCCL 1' "$build/src/config.hpp" || skip "this build has no code for NCCL"
  [[ -x $build/src/tools/ub-info ]] || skip "this build has no ub-info"
  LD_LIBRARY_PATH=$nccl/lib LD_DEBUG=files exits_with 0 "$ub_run" "$build/src/tools/ub-info"
  printed "NCCL: $nccl/lib/libnccl.so.2 \(2\." 'file=.*libuserbuffers_preload'
  if grep libuserbuffers_stand_in <<<"$output"; then fail "it has loaded the stand-in"; fi
}

test_pytorch_starts_and_its_calls_bind_to_the_stand_in() {
  find_real_nccl
  LD_BIND_NOW=1 LD_DEBUG=bindings LD_DEBUG_OUTPUT=bindings exits_with 0 "$ub_run" "$python" -c \
    'import torch; print(torch.cuda.nccl.version())'
  printed '^\(2, [0-9]+'
  exits_with 0 grep -h 'libtorch_cuda.so .*symbol .nccl' bindings.*
  printed "to $preload .*ncclAllReduce'" "to .*/libnccl.so.2 .*ncclGetVersion'"
}

run_tests UbRun
