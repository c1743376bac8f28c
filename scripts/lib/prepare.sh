# shellcheck shell=bash
# Sourced by the scripts: finds or installs what the project needs, and builds it.
# What is already on the machine wins. Python packages go to .tools, in the checkout.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
tools=$root/.tools
PATH=$PATH:$tools/bin

say() { printf '==> %s\n' "$*" >&2; }
die() { say "$@"; exit 1; }
has() { command -v "$1" >/dev/null; }
# is_at_least VERSION MINIMUM
is_at_least() { printf '%s\n' "$2" "$1" | sort --version-sort --check=quiet; }

install_packages() {
  (($# > 0)) || return 0
  has apt-get || die "Missing, by their Debian names: $*. Install them, and run this again."
  local as_root=()
  if ((EUID != 0)); then
    if has sudo && { [[ -t 0 ]] || sudo --non-interactive true 2>/dev/null; }; then
      as_root=(sudo)
    else
      die "Packages are missing. As root, run:  apt-get update && apt-get install $*"
    fi
  fi
  say "Installing with apt: $*"
  "${as_root[@]}" apt-get update -qq || say "apt-get update failed; trying the lists that it has"
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --yes --no-install-recommends "$@" >/dev/null
}

install_from_pypi() {
  if [[ ! -x $tools/bin/pip ]]; then
    python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
    python3 -m venv "$tools"
  fi
  say "Installing into $tools: $*"
  "$tools/bin/pip" install --quiet --disable-pip-version-check "$@"
}

# A machine with a GPU and no CUDA toolkit gets NVIDIA's own wheels.
find_cuda() {
  if [[ -n ${CUDA_HOME:-}${CUDA_PATH:-} || -x /usr/local/cuda/bin/nvcc ]] || has nvcc; then return; fi
  local driver
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) || return 0
  is_at_least "${driver%%$'\n'*}" 580 ||
    die "This machine has a GPU and no nvcc. Its driver is too old for CUDA 13, so install a" \
      "CUDA 12 toolkit (developer.nvidia.com/cuda-toolkit-archive), and run this again."
  local wheels="$tools/lib/python*/site-packages/nvidia/cu13"
  compgen -G "$wheels/bin/nvcc" >/dev/null ||
    install_from_pypi 'cuda-toolkit[nvcc,nvvm,crt,cudart,cccl,nvtx]==13.0.*'
  CUDA_HOME=$(compgen -G "$wheels")
  export CUDA_HOME
}

# prepare [COMMAND:PACKAGE | PKG_CONFIG_NAME=PACKAGE | HEADER@PACKAGE]...
# What a build needs, and these as well.
prepare() {
  local entry missing=()
  for entry in "${CXX:-c++}:g++" ninja:ninja-build meson:meson pkg-config:pkg-config \
    mpirun:openmpi-bin mpicxx:libopenmpi-dev \
    ucx=libucx-dev fmt=libfmt-dev CLI11=libcli11-dev nlohmann_json=nlohmann-json3-dev "$@"; do
    case $entry in
      *=*) pkg-config --exists "${entry%%=*}" 2>/dev/null || missing+=("${entry#*=}") ;;
      *@*) "${CXX:-c++}" -E -x c++ - <<<"#include <${entry%@*}>" &>/dev/null || missing+=("${entry#*@}") ;;
      *) has "${entry%%[: ]*}" || missing+=("${entry##*:}") ;;
    esac
  done
  # Without it Meson installs into lib64, where Debian's loader and CMake do not look.
  if has apt-get && ! has dpkg-architecture; then missing+=(dpkg-dev); fi
  install_packages "${missing[@]}"

  meson=meson
  if ! is_at_least "$(meson --version)" 1.0; then
    meson=$tools/bin/meson
    [[ -x $meson ]] || install_from_pypi 'meson>=1.0'
  fi
  find_cuda
}

# What the Python package's build, tests and linters need. It sets `for_python`, a Meson option.
prepare_python() {
  local wanted=$root/python/requirements-dev.txt
  if ! cmp --silent "$wanted" "$tools/requirements.txt"; then
    python3 -c 'import os, sys, sysconfig
sys.exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' ||
      install_packages python3-dev
    install_from_pypi --no-compile --requirement "$wanted"
    cp "$wanted" "$tools/requirements.txt"
  fi
  for_python=-Dpython=$tools/bin/python
}

# configure DIRECTORY [MESON OPTION]...
configure() {
  local directory=$1 again=()
  shift
  [[ ! -e $directory/build.ninja ]] || again=(--reconfigure)
  mkdir -p "$directory"
  "$meson" setup "${again[@]}" "$@" "$directory" "$root" >"$directory/setup.log" 2>&1 ||
    { cat "$directory/setup.log" >&2; die "Configuring $directory failed."; }
}

prepare_for_tests() {
  prepare gtest=libgtest-dev dlpack/dlpack.h@libdlpack-dev git:git "$@"
  prepare_python
}

# configure_with_tests [MESON OPTION]...: the folder build, after prepare_for_tests.
configure_with_tests() {
  configure "$root/build" -Dtests=enabled -Dtools=enabled -Dmpi=enabled "$for_python" "$@"
}

# build DIRECTORY [TARGET]...
build() {
  say "Building in $1"
  ninja -C "$1" -j "$(nproc)" "${@:2}"
}
