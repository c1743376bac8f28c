"""The parts of vLLM that the plug-in relies on."""

import logging
from typing import TYPE_CHECKING

from userbuffers_plugin._patching import find

if TYPE_CHECKING:
    from userbuffers_plugin._carrier import Carrier

# Under this name the lines get vLLM's format, level and destination.
logger = logging.getLogger("vllm.userbuffers")

GROUP = "vllm.distributed.parallel_state:GroupCoordinator"
WORKER = "vllm.v1.worker.worker_base:WorkerBase"

ALL_REDUCE = "vllm.distributed:tensor_model_parallel_all_reduce"
CURRENT_CONFIG = "vllm.config:get_current_vllm_config_or_none"
CURRENT_GROUP = "vllm.distributed.parallel_state:get_tp_group"
CACHE_FACTORS = "vllm.envs:compile_factors"
CONFIGURE_PASSES = "vllm.compilation.passes.pass_manager:PostGradPassManager.configure"
WARM_UP = "vllm.v1.worker.gpu_worker:Worker.compile_or_warm_up_model"
NEEDED = [
    ALL_REDUCE,
    CURRENT_CONFIG,
    CURRENT_GROUP,
    CACHE_FACTORS,
    CONFIGURE_PASSES,
    WARM_UP,
    "vllm.ir.ops:rms_norm",
    "vllm.ir.ops:fused_add_rms_norm",
]

_COMMUNICATOR_METHODS = [
    "all_reduce",
    "all_gather",
    "all_gatherv",
    "gather",
    "reduce_scatter",
    "reduce_scatterv",
    "destroy",
]


def why_unsuitable(communicator: object) -> str | None:
    for method in _COMMUNICATOR_METHODS:
        if not hasattr(communicator, method):
            return f"vLLM's communicator, a {type(communicator).__name__}, has no {method}"
    return None


def current_carrier() -> "Carrier | None":
    """That of the tensor-parallel group, if the group exists and uses the plug-in."""
    try:
        group = find(CURRENT_GROUP)()
    except AssertionError:  # This is how vLLM says that there is no group.
        return None
    return getattr(group.device_communicator, "userbuffers_carrier", None)
