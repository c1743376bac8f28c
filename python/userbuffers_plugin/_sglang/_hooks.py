"""The parts of SGLang that the plug-in relies on."""

import importlib.util
import logging

from userbuffers_plugin._patching import find

# Under this name the lines get SGLang's format, level and destination.
logger = logging.getLogger("sglang.userbuffers")

GROUP = "sglang.srt.distributed.parallel_state:GroupCoordinator"

ARGUMENTS = "sglang.srt.runtime_context:get_server_args"
CURRENT_GROUPS = "sglang.srt.runtime_context:get_parallel"
FUSED_NORM = "sglang.srt.layers.layernorm:_forward_with_allreduce_fusion"
GEMMA_NORM = "sglang.srt.layers.layernorm:GemmaRMSNorm"
PLAIN_NORM = "sglang.srt.layers.layernorm:RMSNorm"
REPORT_STATE = "sglang.srt.managers.scheduler:Scheduler.get_internal_state"

_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
RELEASE_MEMORY = f"{_UPDATER}.release_memory_occupation"
RESUME_MEMORY = f"{_UPDATER}.resume_memory_occupation"

# A layer asks a gate whether to leave an all-reduce to the norm after it. SGLang 1.0 joins its
# layers with "boundaries", and SGLang 0.5 with a "layer communicator".
_BOUNDARIES = "sglang.srt.layers.layer_boundary"
_COMMUNICATOR = "sglang.srt.layers.communicator"
BOUNDARY_GATE = f"{_BOUNDARIES}.fusions.allreduce:flashinfer_ar_fusion_applies"
COMMUNICATOR_GATE = f"{_COMMUNICATOR}:apply_flashinfer_allreduce_fusion"
PUTS_OFF_SUM = f"{_COMMUNICATOR}:LayerCommunicator.should_fuse_mlp_allreduce_with_next_layer"

_GROUP_METHODS = [
    "all_reduce",
    "_all_reduce_in_place",
    "all_gather",
    "all_gather_into_tensor",
    "_all_gather_into_tensor",
    "reduce_scatter_tensor",
    "_reduce_scatter_tensor",
    "graph_capture",
    "destroy",
]


def has_boundaries() -> bool:
    return importlib.util.find_spec(_BOUNDARIES) is not None


def needed() -> list[str]:
    return [
        *(f"{GROUP}.{method}" for method in _GROUP_METHODS),
        *(ARGUMENTS, CURRENT_GROUPS, FUSED_NORM, GEMMA_NORM, PLAIN_NORM, REPORT_STATE),
        *(RELEASE_MEMORY, RESUME_MEMORY),
        *([BOUNDARY_GATE] if has_boundaries() else [COMMUNICATOR_GATE, PUTS_OFF_SUM]),
    ]


def server_argument(name: str) -> object:
    """None if this version has no such argument."""
    try:
        return getattr(find(ARGUMENTS)(), name, None)
    except ValueError:  # A program has made SGLang's groups without a server.
        return None
