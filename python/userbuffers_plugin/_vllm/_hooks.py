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

SLEEP = "vllm.v1.worker.gpu_worker:Worker.sleep"
WAKE_UP = "vllm.v1.worker.gpu_worker:Worker.wake_up"
NEEDED_FOR_ANY_GROUP = [SLEEP, WAKE_UP]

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

EXPERT_GROUP = "vllm.distributed.parallel_state:get_ep_group"
FORWARD_CONTEXT = "vllm.forward_context:get_forward_context"
_EXPERTS = "vllm.model_executor.layers.fused_moe"
GATHERING_EXCHANGE = (
    f"{_EXPERTS}.prepare_finalize.naive_dp_ep:MoEPrepareAndFinalizeNaiveDPEPModular"
)
SET_UP_EXCHANGE = f"{GATHERING_EXCHANGE}.post_init_setup"
QUANTIZE = f"{_EXPERTS}.prepare_finalize.naive_dp_ep:_quantize_and_setup_dispatch"
LAY_OUT_SCALES = f"{_EXPERTS}.prepare_finalize.naive_dp_ep:_unwrap_scale_and_prepare_for_moe"
SUM_LEFT_TO_EXCHANGE = f"{_EXPERTS}.topk_weight_and_reduce:TopKWeightAndReduceDelegate"
WEIGHTED_SUM = f"{_EXPERTS}.topk_weight_and_reduce:TopKWeightAndReduceContiguous"
NEEDED_FOR_EXPERTS = [
    EXPERT_GROUP,
    FORWARD_CONTEXT,
    SET_UP_EXCHANGE,
    QUANTIZE,
    LAY_OUT_SCALES,
    SUM_LEFT_TO_EXCHANGE,
    WEIGHTED_SUM,
    f"{GATHERING_EXCHANGE}.allocate_fused_expert_output",
    "vllm.forward_context:DPMetadata.get_chunk_sizes_across_dp_rank",
]

STAGE_GROUP = "vllm.distributed.parallel_state:get_pp_group"
NEEDED_FOR_STAGES = [STAGE_GROUP, f"{GROUP}.isend_tensor_dict", f"{GROUP}.irecv_tensor_dict"]

COLLECTIVE_METHODS = [
    "all_reduce",
    "all_gather",
    "all_gatherv",
    "gather",
    "reduce_scatter",
    "reduce_scatterv",
    "destroy",
]


def why_unsuitable(communicator: object, methods: list[str]) -> str | None:
    for method in methods:
        if not hasattr(communicator, method):
            return f"vLLM's communicator, a {type(communicator).__name__}, has no {method}"
    return None


def current_carrier(group_hook: str = CURRENT_GROUP) -> "Carrier | None":
    """That of a group, by default the tensor-parallel one, if it exists and uses the plug-in."""
    try:
        group = find(group_hook)()
    except AssertionError:  # This is how vLLM says that there is no group.
        return None
    return getattr(group.device_communicator, "userbuffers_carrier", None)
