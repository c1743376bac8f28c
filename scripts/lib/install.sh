# shellcheck shell=bash
# shellcheck disable=SC2154 # prepare.sh sets $tools.
# Sourced by prepare.sh: installs packages. Root uses apt where there is one. What apt does not
# provide goes to .tools, in the checkout, from PyPI or conda-forge.

# The packages that need no root, by their Debian names.
declare -A on_pypi=([meson]=meson [ninja-build]=ninja [cmake]=cmake)
declare -A on_conda_forge=(
  [pkg-config]=pkg-config==0.29.2
  [libfmt-dev]=fmt==9.1.0
  [libcli11-dev]=cli11==2.3.2
  [nlohmann-json3-dev]=nlohmann_json==3.11.2
  [libgtest-dev]=gtest==1.12.1 # The newest builds need a newer libstdc++ than that of g++ 12.
  [libdlpack-dev]=dlpack==1.3
)
# The packages that the scripts can do without, and what they say then.
declare -A if_missing=(
  [libucx-dev]="pkg-config finds no UCX 1.12 or later. Without UCX, jobs of several nodes are off"
  [spin]="There is no Spin, so the tests of the protocol's model are skipped"
  [g++-aarch64-linux-gnu]="There is no compiler for aarch64, so the tests for Arm are skipped"
  [qemu-user]="There is no qemu-aarch64, so the tests for Arm are skipped"
  [iproute2]="There is no ip, so the tests that link network namespaces are skipped"
  [locales]="There are no locale sources, so the test under a French locale is skipped"
  [dpkg-dev]="There is no dpkg-architecture, so give Meson --libdir lib when you install"
)

# is_installed REQUIREMENT
is_installed() {
  case $1 in
    meson:*) has meson && is_at_least "$(meson --version)" 1.0 ;;
    /*:*) [[ -e ${1%:*} ]] ;;
    *:*) has "${1%%[: ]*}" ;;
    *@*) "${CXX:-c++}" -E -x c++ - <<<"#include <${1%@*}>" &>/dev/null ;;
    *=*) pkg-config --exists "${1%=*}" 2>/dev/null ;;
  esac
}

package_of() { printf '%s\n' "${1##*[:@=]}"; }

# install_with_apt PACKAGE...: does nothing unless this is root, on a system with apt.
install_with_apt() {
  if (($# == 0 || EUID != 0)) || ! has apt-get; then return; fi
  say "Installing with apt: $*"
  apt-get update -qq || say "apt-get update failed; trying the lists that it has"
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@" >/dev/null
}

# die_without WHAT PACKAGES
die_without() {
  die "Missing: $1. Load a module for it, or have it installed (on Debian: apt-get install $2)."
}

# require_of_python WHAT PACKAGE CODE: the code fails if Python lacks that part.
require_of_python() {
  python3 -c "$3" 2>/dev/null || install_with_apt "$2"
  python3 -c "$3" 2>/dev/null || die_without "$1" "$2"
}

install_from_pypi() {
  if [[ ! -x $tools/bin/pip ]]; then
    require_of_python "Python 3 with its venv module" python3-venv 'import ensurepip'
    python3 -m venv "$tools"
  fi
  say "Installing into $tools: $*"
  "$tools/bin/pip" install --quiet --disable-pip-version-check "$@" ||
    die "Installing from PyPI failed: $*"
}

# install_from_conda_forge NAME==VERSION FOLDER, with the conda project's client for Python. The
# package comes without its dependencies, so that programs keep their compiler's C++ runtime.
install_from_conda_forge() {
  "$tools/bin/python" -c 'import rattler' 2>/dev/null || install_from_pypi 'py-rattler>=0.22,<0.31'
  say "Installing into $tools: $1"
  "$tools/bin/python" - "$1" "$2" "$tools/conda/cache" <<'PYTHON' ||
import asyncio, os, sys
import rattler, rattler.exceptions

async def install(package, folder, cache):
    platforms = [rattler.Platform.current(), "noarch"]
    try:
        found = await rattler.Gateway(cache).query(["conda-forge"], platforms, [package], False)
    except rattler.exceptions.GatewayError as error:
        sys.exit(f"conda-forge cannot be reached: {error}")
    builds = [build for of_platform in found for build in of_platform]
    if not builds:
        sys.exit(f"conda-forge has no {package} for {platforms[0]}")
    await rattler.install([max(builds)], folder, cache_dir=cache, show_progress=False)

asyncio.run(install(*sys.argv[1:]))
os._exit(0)  # Now and then, rattler crashes while the interpreter shuts down.
PYTHON
    die "Installing from conda-forge failed: $1"
}

# use_conda_package NAME==VERSION. Each has a folder of its own, so that the path to one package's
# headers never hides an installed copy of another.
use_conda_package() {
  local folder=$tools/conda/${1/==/-}
  compgen -G "$folder/conda-meta/*.json" >/dev/null || install_from_conda_forge "$1" "$folder"
  case $1 in
    pkg-config==*)
      # The package's wrapper rewrites the prefixes of the system's libraries, and the program
      # behind the wrapper knows none of the system's folders.
      [[ -L $folder/bin/pkg-config ]] || ln -sf pkg-config.bin "$folder/bin/pkg-config"
      PATH=$PATH:$folder/bin
      local system
      system=$(printf '%s/pkgconfig:' /usr{/local,}/{"lib/$(uname -m)-linux-gnu",lib64,lib,share})
      export PKG_CONFIG_LIBDIR=${PKG_CONFIG_LIBDIR-${system%:}}
      ;;
    dlpack==*) prepend CPLUS_INCLUDE_PATH "$folder/include" ;; # It has no file for pkg-config.
    *) prepend PKG_CONFIG_PATH "$(compgen -G "$folder/*/pkgconfig")" ;;
  esac
}

# require REQUIREMENT...: installs those that are missing. Each names what to look for, and then
# its Debian package: COMMAND:PACKAGE, /FILE:PACKAGE, PKG_CONFIG_NAME=PACKAGE or HEADER@PACKAGE.
require() {
  local requirement package missing=()
  for requirement; do
    is_installed "$requirement" || missing+=("$(package_of "$requirement")")
  done
  install_with_apt "${missing[@]}"

  for requirement; do
    if is_installed "$requirement"; then continue; fi
    package=$(package_of "$requirement")
    if [[ -n ${on_pypi[$package]:-} ]]; then
      [[ -x $tools/bin/${on_pypi[$package]} ]] || install_from_pypi "${on_pypi[$package]}"
    elif [[ -n ${on_conda_forge[$package]:-} ]]; then
      use_conda_package "${on_conda_forge[$package]}"
    elif [[ -n ${if_missing[$package]:-} ]]; then
      say "${if_missing[$package]}"
    else
      die_without "${requirement%[:@=]*}" "$package"
    fi
  done
}
