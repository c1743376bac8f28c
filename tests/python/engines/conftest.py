"""Shows the installed engine the package's entry points and the tests' stand-ins for its compiled
kernels, and keeps its traffic on loopback."""

import importlib.util
import logging
import os
import pathlib
import sys
import tempfile

import pytest

HERE = pathlib.Path(__file__).parent
ROOT = HERE.parents[2]
VLLM_PLATFORM = """
[vllm.platform_plugins]
plain_cpu = plain_cpu:platform
[vllm.general_plugins]
plain_cpu = plain_cpu:install_kernels
"""

# Each engine pins its own PyTorch, so an environment holds at most one of them.
ENGINES = ["sglang", "vllm"]
ENGINE = next((name for name in ENGINES if importlib.util.find_spec(name)), None)

collect_ignore = [f"in_{name}" for name in ENGINES if name != ENGINE]


def declare(folder, name, entry_points):
    metadata = folder / f"{name}-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(entry_points)


def entry_points_of_the_package():
    import tomllib

    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    return "".join(
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
        for group, points in groups.items()
    )


@pytest.fixture
def our_warnings():
    """A list that collects them."""
    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logger = logging.getLogger(f"{ENGINE}.userbuffers")
    logger.addHandler(handler)
    yield warnings
    logger.removeHandler(handler)


@pytest.hookimpl(trylast=True)  # After the folder above has cleared the caller's settings.
def pytest_configure(config):
    if ENGINE is None:
        return
    scratch = tempfile.TemporaryDirectory()
    config.add_cleanup(scratch.cleanup)
    folder = pathlib.Path(scratch.name)
    declare(folder, "userbuffers", entry_points_of_the_package())
    paths = [str(folder), str(HERE / f"in_{ENGINE}" / "site"), str(ROOT / "python")]
    sys.path.extend(paths)
    os.environ.update(
        PYTHONPATH=os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), *paths]),
        CUDA_VISIBLE_DEVICES="-1",  # With an empty list, vLLM would still expect Triton to work.
        DO_NOT_TRACK="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",
        TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"),
        UCX_NET_DEVICES="lo",
    )
    {"sglang": configure_sglang, "vllm": configure_vllm}[ENGINE](folder)


def configure_sglang(folder):
    first, last = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
    os.environ.update(
        SGLANG_CACHE_DIR=str(folder / "cache"),
        SGLANG_CPU_OMP_THREADS_BIND=f"{first}|{last}",  # Or each rank would need a NUMA node.
        SGLANG_HOST_IP="127.0.0.1",
        SGLANG_NCCL_SO_PATH=os.devnull,  # With PyTorch's NCCL, SGLang would look for a GPU.
        SGLANG_USE_CPU_ENGINE="1",
    )


def configure_vllm(folder):
    declare(folder, "plain_cpu", VLLM_PLATFORM)
    os.environ.update(
        VLLM_ALLREDUCE_USE_FLASHINFER="0",
        VLLM_CACHE_ROOT=str(folder / "cache"),
        VLLM_CONFIG_ROOT=str(folder / "config"),
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        VLLM_CPU_SIM_MULTI_NUMA="0",  # If it is unset, each data-parallel rank needs a NUMA node.
        VLLM_DISABLE_PYNCCL="1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
    )
