#!/usr/bin/env bash
# What pip gives, in a clean virtual environment and away from the checkout. Takes a Python.
# shellcheck source=tests/programs/harness.sh
source "$(dirname "$0")/harness.sh"

unset PYTHONPATH LD_LIBRARY_PATH
export GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_COMPILE=0
oldest=$1 # It has the oldest PyTorch that the package supports. pip takes the newest.
stage=$(mktemp -d)
mock_nccl=$stage/libnccl.so.2
trap 'rm -rf "$stage"' EXIT
"$oldest" -m venv "$stage/clean"
python=$stage/clean/bin/python
"$python" -m pip install --quiet --upgrade pip # Old ones take only one setup-args.
"${CXX:-c++}" -std=c++20 -shared -fPIC -Wl,-soname,libnccl.so.2 -I"$root/src" \
  -I"$root/tests/stand_in" "$root"/tests/stand_in/mock/*.cpp -o "$mock_nccl"

# It builds kernels only where they can run. It optimises as users do, since that decides what links.
settings=()
nvidia-smi --list-gpus &>/dev/null || settings+=(--config-settings=setup-args=-Dcuda=disabled)

# Two ranks add up their numbers, with the package under the folder $2.
reduces_with() {
  cat >program.py <<'PYTHON'
import importlib.metadata, sys
for group in ("vllm.general_plugins", "sglang.srt.plugins"):
    importlib.metadata.entry_points(group=group)["userbuffers_plugin"].load()()
assert "torch" not in sys.modules, "the plug-in is off, and should load nothing"
import torch, torch.distributed as dist, userbuffers, userbuffers_plugin._sglang, userbuffers_plugin._vllm
assert userbuffers.__file__.startswith(sys.argv[1]), userbuffers.__file__
dist.init_process_group("gloo")
manager = userbuffers.initialize(device="local-rank", log="off")
x = torch.ops.userbuffers.create_userbuffers_tensor((4,), torch.bfloat16).fill_(manager.rank + 1)
all_reduce = torch.compile(torch.ops.userbuffers.all_reduce, fullgraph=True, backend="aot_eager")
total = all_reduce(x, "sum")
manager.synchronize()
dist.all_reduce(x, group=dist.new_group(backend="userbuffers"))
assert torch.equal(x, total)
sys.stdout.write(f"rank {manager.rank} has {total.tolist()}\n")
dist.destroy_process_group()
PYTHON
  exits_with 0 "$1" -m torch.distributed.run --nproc-per-node=2 --local-addr=127.0.0.1 \
    --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 program.py "$2"
  printed 'rank 0 has \[3.0, 3.0, 3.0, 3.0\]' 'rank 1 has \[3.0, 3.0, 3.0, 3.0\]'
}

test_one_wheel_serves_the_newest_pytorch_and_the_oldest() {
  # A git URL shows more than a folder: that every file is committed.
  local source=$root changes
  if changes=$(git -C "$root" status --porcelain 2>/dev/null) && [[ -z $changes && -e $root/.git ]]; then
    source=git+file://$root
  fi
  echo "building from $source"
  exits_with 0 "$python" -m pip wheel --no-deps "${settings[@]}" "$source"
  exits_with 0 "$python" -m zipfile --list userbuffers-*.whl
  printed userbuffers/py.typed userbuffers/_native.pyi 'userbuffers/libuserbuffers\.so\.[0-9]+ '
  exits_with 0 "$python" -m pip install userbuffers-*.whl
  reduces_with "$python" "$stage/clean"
  carries_a_sum "$stage/clean/bin/ub-run" "$mock_nccl"
  printed "$stage/clean/.*/libuserbuffers_stand_in.so"
  exits_with 1 env --ignore-environment "$stage/clean/bin/ub-run" /usr/bin/printenv LC_CTYPE
  exits_with 0 "$python" -c 'import torch.distributed as dist
dist.init_process_group("userbuffers", store=dist.HashStore(), rank=0, world_size=1)'
  exits_with 0 "$python" -m pip install pytest numpy
  exits_with 0 "$python" -m torch.distributed.run --nproc-per-node=2 --local-addr=127.0.0.1 \
    --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 \
    -m pytest --exitfirst -p no:cacheprovider "$root/tests/python/backend"

  exits_with 0 "$python" -m pip install --no-deps --target for_oldest userbuffers-*.whl
  PYTHONPATH=$PWD/for_oldest reduces_with "$oldest" "$PWD/for_oldest"
}

test_the_oldest_build_tools_that_pyproject_allows_give_a_wheel_that_works() {
  local tools
  mapfile -t tools < <(grep '^requires = ' "$root/pyproject.toml" | grep -oP '"\K[\w-]+>=[\d.]+' |
    grep -v '^torch' | sed 's/>=/==/')
  [[ ${tools[*]} == *meson==* ]] || fail "pyproject.toml names no oldest Meson"
  exits_with 0 "$python" -m pip install --target tools "${tools[@]}"
  # pip's own release does not matter here, and the clean environment has one that is new enough.
  PATH=$PWD/tools/bin:$PATH PYTHONPATH=$PWD/tools exits_with 0 "$python" -m pip --python "$oldest" \
    install --verbose --no-deps --no-build-isolation --target installed \
    --config-settings=setup-args={-Doptimization=0,-Dcuda=disabled} "$root"
  printed "Version: $(PYTHONPATH=$PWD/tools tools/bin/meson --version)"
  PYTHONPATH=$PWD/installed reduces_with "$oldest" "$PWD/installed"
  PYTHONPATH=$PWD/installed carries_a_sum installed/bin/ub-run "$mock_nccl"
}

run_tests Pip
