# shellcheck shell=bash
# Sourced by scripts/test: what a cross build for aarch64 needs, from Debian's packages.

gtest_sources() { echo "$(pkg-config --variable=includedir gtest)/../src/googletest/googletest"; }

can_emulate_arm() { has aarch64-linux-gnu-g++ && has qemu-aarch64 && [[ -d $(gtest_sources) ]]; }

# prepare_for_arm DIRECTORY: leaves Meson's cross file there, as cross.ini.
prepare_for_arm() {
  local compiler=aarch64-linux-gnu-g++ libraries=$1/libraries headers sources loader
  headers=$(pkg-config --variable=includedir fmt)
  sources=$(gtest_sources)
  loader=$("$compiler" -print-file-name=ld-linux-aarch64.so.1)

  # Only fmt's headers are used. GoogleTest has to be compiled.
  mkdir -p "$libraries"
  "$compiler" -c -idirafter "$headers" -I"$sources" "$sources/src/gtest-all.cc" -o "$libraries/gtest.o"
  aarch64-linux-gnu-ar crs "$libraries/libgtest.a" "$libraries/gtest.o"
  local package='Name: %s\nDescription:\nVersion: %s\nCflags: -idirafter%s\nLibs: %s\n'
  # shellcheck disable=SC2059
  {
    printf "$package" fmt "$(pkg-config --modversion fmt)" "$headers" '' >"$libraries/fmt.pc"
    printf "$package" gtest "$(pkg-config --modversion gtest)" "$headers" "$libraries/libgtest.a" \
      >"$libraries/gtest.pc"
  }

  # The emulated pages have 64 KiB, as Grace's usually do.
  cat >"$1/cross.ini" <<INI
[binaries]
c = 'aarch64-linux-gnu-gcc'
cpp = '$compiler'
ar = 'aarch64-linux-gnu-ar'
pkgconfig = 'pkg-config'
exe_wrapper = ['qemu-aarch64', '-p', '65536', '-L', '$(realpath "$(dirname "$loader")/..")']

[properties]
pkg_config_libdir = '$libraries'

[host_machine]
system = 'linux'
cpu_family = 'aarch64'
cpu = 'aarch64'
endian = 'little'
INI
}
