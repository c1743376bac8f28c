"""The plug-in for vLLM. It changes nothing until all ranks of a group have agreed to use it."""

import functools
from typing import Any

from userbuffers_plugin._counts import Counts
from userbuffers_plugin._patching import find, why_missing, wrap
from userbuffers_plugin._start import start, warn_of_declining
from userbuffers_plugin._vllm import _hooks
from userbuffers_plugin._vllm._hooks import logger

# With other values, experts lie elsewhere, a group outlives a rank, or tokens take another way.
_USUAL_FOR_EXPERTS = {
    "expert_placement_strategy": "linear",
    "enable_elastic_ep": False,
    "enable_fault_tolerance": False,
    "prefill_context_parallel_size": 1,
}


@functools.cache
def install() -> None:
    if objection := why_missing("vLLM", [_hooks.GROUP, _hooks.WORKER]):
        warn_of_declining(logger, objection)
        return
    wrap(f"{_hooks.GROUP}.__init__", _make_group)
    find(_hooks.WORKER).userbuffers_counts = _counts


def _make_group(original: Any, group: Any, /, *arguments: Any, **keywords: Any) -> None:
    """A worker makes its groups before it loads the model and measures its free memory."""
    original(group, *arguments, **keywords)
    starters = {"tp": _start_tensors, "ep": _start_experts, "pp": _start_stages}
    starter = starters.get(group.unique_name.partition(":")[0])
    if starter is not None and group.world_size > 1:
        starter(group, getattr(group, "device_communicator", None))


def _start_tensors(group: Any, communicator: Any) -> None:
    objection = _objection(_hooks.NEEDED, communicator, _hooks.COLLECTIVE_METHODS)
    if carrier := start(group.cpu_group, group.device, logger, objection):
        from userbuffers_plugin._vllm._take_over import take_over

        take_over(group, carrier)


def _start_experts(group: Any, communicator: Any) -> None:
    """Only where vLLM would gather every rank's tokens, which is its default exchange."""
    if not (
        _setting("enable_expert_parallel")
        and _setting("data_parallel_size", 1) > 1
        and _setting("all2all_backend") == "allgather_reducescatter"
    ):
        return
    objection = _objection(_hooks.NEEDED_FOR_EXPERTS, communicator, ["destroy"])
    for name, usual in _USUAL_FOR_EXPERTS.items():
        if _setting(name, usual) != usual:
            objection = objection or f"vLLM runs with {name}={_setting(name)}"
    if carrier := start(group.cpu_group, group.device, logger, objection, " for experts"):
        from userbuffers_plugin._vllm._experts import take_over_experts

        take_over_experts(communicator, carrier)


def _start_stages(group: Any, communicator: Any) -> None:
    objection = _objection(_hooks.NEEDED_FOR_STAGES, communicator, ["destroy"])
    if carrier := start(group.cpu_group, group.device, logger, objection, " between stages"):
        from userbuffers_plugin._vllm._stages import take_over_stages

        take_over_stages(group, carrier)


def _setting(name: str, default: Any = None) -> Any:
    """One of vLLM's settings for parallelism."""
    if why_missing("vLLM", [_hooks.CURRENT_CONFIG]):
        return default
    config = find(_hooks.CURRENT_CONFIG)()
    return default if config is None else getattr(config.parallel_config, name, default)


def _objection(hooks: list[str], communicator: object, methods: list[str]) -> str | None:
    hooks = [*hooks, *_hooks.NEEDED_FOR_ANY_GROUP]
    if objection := why_missing("vLLM", hooks) or _hooks.why_unsuitable(communicator, methods):
        return objection
    if _setting("use_ubatching"):
        return "vLLM overlaps micro-batches, which the plug-in does not support"
    return None


def _counts(worker: object) -> dict[str, object] | None:
    """For `collective_rpc("userbuffers_counts")`: the sums over the worker's groups. None where the
    plug-in is not in use."""
    groups = [_hooks.CURRENT_GROUP, _hooks.EXPERT_GROUP, _hooks.STAGE_GROUP]
    counts = [carrier.counts for carrier in map(_hooks.current_carrier, groups) if carrier]
    return sum(counts, Counts()).as_dict() if counts else None
