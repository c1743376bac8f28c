#!/usr/bin/env bash
# What `meson install` gives, used from where it was moved to. Takes the build directory.
# shellcheck source=tests/programs/harness.sh
source "$(dirname "$0")/harness.sh"

LD_LIBRARY_PATH=${LD_LIBRARY_PATH//"$1/src"/} # Meson points it at the library in the build.
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
DESTDIR=$stage ninja -C "$1" install >"$stage/log" 2>&1 || fail "$(<"$stage/log")"
libdir=$(dirname "$(find "$stage" -name libuserbuffers.so)")
prefix=$(dirname "$(dirname "$(find "$stage" -name ub-info)")")
mock_nccl=$(realpath "$1/tests/stand_in/libnccl.so.2")

write_program() {
  cat >main.cpp <<'CPP'
#include <userbuffers/userbuffers.hpp>
int main() {
  auto managers = ub::UserBuffersManager::create_all(1, {.backend = ub::Backend::host});
  ub::Communicator comm(managers[0]);
  int input = 42, output = 0;
  comm.all_reduce(&input, &output, 1, ub::DataType::i32);
  try {
    comm.all_reduce(nullptr, &output, 1, ub::DataType::i32);
  } catch (const ub::Error&) {
    return output;
  }
}
CPP
}

test_the_tools_run() {
  exits_with 0 "$prefix/bin/ub-info" --check
  exits_with 0 ranks 2 "$prefix/bin/ub-bench" all_reduce -b 1K -e 1K
  printed 'values : 0 OK'
}

test_ub_run_finds_its_libraries() {
  carries_a_sum "$prefix/bin/ub-run" "$mock_nccl"
  printed "$libdir/libuserbuffers_stand_in.so" "$libdir/libuserbuffers.so"
}

test_pkg_config_builds_the_first_program_of_the_docs() {
  local flags
  read -ra flags < <(PKG_CONFIG_PATH=$libdir/pkgconfig \
    pkg-config --define-variable=prefix="$prefix" --cflags --libs userbuffers)
  mpicxx -std=c++20 "$root/examples/all_reduce.cpp" "${flags[@]}" -o program
  LD_LIBRARY_PATH=$libdir exits_with 0 ranks 2 ./program
  printed 'right on every rank'
}

test_cmake_builds_a_program() {
  write_program
  cat >CMakeLists.txt <<'CMAKE'
cmake_minimum_required(VERSION 3.16)
project(user CXX)
find_package(userbuffers 0.1 REQUIRED)
add_executable(program main.cpp)
target_link_libraries(program userbuffers::userbuffers)
CMAKE
  exits_with 0 cmake -S . -B out -G Ninja -DCMAKE_PREFIX_PATH="$prefix"
  exits_with 0 cmake --build out
  exits_with 42 out/program
}

test_each_header_compiles_alone_with_no_cuda_toolkit() {
  local header compiler
  for header in "$root"/include/userbuffers/*.hpp; do
    header=userbuffers/$(basename "$header")
    compiler=${CXX:-c++}
    case $header in
      */mpi.hpp) compiler=mpicxx ;;
      */memory_resource.hpp | */tensorrt.hpp | */thrust.hpp | */torch.hpp) # These need what they adapt.
        [[ -f $prefix/include/$header ]] || fail "$header is not installed"
        continue
        ;;
    esac
    exits_with 0 "$compiler" -std=c++20 -fsyntax-only -Wall -Wextra -Wpedantic -Werror -H \
      -DOMPI_SKIP_MPICXX -I"$prefix/include" -x c++ - <<<"#include <$header>"
    if grep -E '/cuda[^/]*\.h$' <<<"$output"; then fail "$header includes those"; fi
  done
}

test_a_c_program_builds_as_strict_c99() {
  cc -std=c99 -Wall -Wextra -Wpedantic -Werror "$root/examples/three_ranks.c" -o program \
    -I"$prefix/include" -L"$libdir" -luserbuffers -pthread
  LD_LIBRARY_PATH=$libdir exits_with 0 ./program
}

test_the_library_is_versioned_and_needs_neither_cuda_nor_mpi() {
  exits_with 0 readelf --dynamic "$libdir/libuserbuffers.so"
  printed 'SONAME.*libuserbuffers\.so\.[0-9]+'
  if grep -iE 'NEEDED.*(cuda|nccl|mpi|fmt)' <<<"$output"; then fail "it links those"; fi
}

test_only_public_names_are_exported() {
  exits_with 0 nm --dynamic --defined-only --demangle --format=just-symbols \
    "$libdir/libuserbuffers.so"
  printed '^ub::Communicator::all_reduce'
  local name
  while read -r name; do printed "^$name$"; done < <(
    grep -oP 'UB_API .*?\Kub_\w+(?=\()' "$prefix/include/userbuffers/userbuffers.h")
  if grep -vE '^((typeinfo|typeinfo name|vtable) for )?ub(::|_)' <<<"$output" ||
    grep -E '^ub::detail::' <<<"$output"; then
    fail "those are not public"
  fi
}

run_tests Installation
