# shellcheck shell=bash
# shellcheck disable=SC2154 # prepare.sh sets $root and $tools.
# Sourced by scripts/test: runs the plug-in's tests in real vLLM and SGLang, on CPUs.
# Each release of an engine pins its own PyTorch, so each gets a virtual environment of its own.

# prepare_engine ENVIRONMENT REQUIREMENTS
# Prints why the tests cannot run here, or installs what they need and prints nothing.
prepare_engine() {
  local environment=$1 wanted=$2 installed=$1/requirements.txt
  if cmp --silent "$wanted" "$installed"; then return; fi
  if [[ $(uname -m) != x86_64 ]] ||
    ! "$tools/bin/python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "its pinned packages need x86-64 and Python 3.11 or later"
  elif (($(df --output=avail --block-size=G "$root" | tr -dc 0-9) < 12)); then
    echo "installing it needs 12 GB of free disk"
  else
    say "Installing the engine into $environment"
    if "$tools/bin/python" -m venv --clear "$environment" >&2 &&
      "$environment/bin/pip" install --quiet --disable-pip-version-check --no-compile \
        --no-deps --only-binary :all: --requirement "$wanted" >&2; then
      cp "$wanted" "$installed"
    else
      echo "pip could not install its pinned packages"
    fi
  fi
}

# test_in_engine DIRECTORY ENGINE [RELEASE]: with the Python package that was built in DIRECTORY.
test_in_engine() (
  tests=$root/tests/python/engines/in_$2 release=${3:+-$3}
  environment=$root/build-$2$release
  obstacle=$(prepare_engine "$environment" "$tests/requirements$release.txt")
  if [[ -n $obstacle ]]; then
    echo "[  SKIPPED ] real_$2$release, because $obstacle (0 ms)"
    exit 0
  fi
  unset PYTHONDONTWRITEBYTECODE # Each of some twenty processes would compile the engine again.
  export PYTHONPATH=$root/$1/python OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo
  python=(timeout --kill-after=10 1200 "$environment/bin/python")
  pytest=(-m pytest --quiet --color=no -p no:cacheprovider)
  result=0
  # Once a rank has failed, its peers are out of step with it.
  "${python[@]}" -m torch.distributed.run --nproc-per-node=2 --local-addr=127.0.0.1 \
    --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 \
    "${pytest[@]}" --exitfirst "$tests/ranks" 2>&1 || result=1
  "${python[@]}" "${pytest[@]}" "$tests/programs" 2>&1 || result=1
  exit "$result"
)
