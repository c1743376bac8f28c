"""The plug-in for vLLM. It changes nothing until all ranks of a group have agreed to use it."""

import functools
from typing import Any

from userbuffers_plugin._patching import find, why_missing, wrap
from userbuffers_plugin._start import start, warn_of_declining
from userbuffers_plugin._vllm import _hooks
from userbuffers_plugin._vllm._hooks import logger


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
    if group.unique_name.partition(":")[0] != "tp" or group.world_size == 1:
        return
    carrier = start(group.cpu_group, group.device, logger, _objection_to(group))
    if carrier is not None:
        from userbuffers_plugin._vllm._take_over import take_over

        take_over(group, carrier)


def _objection_to(group: Any) -> str | None:
    communicator = getattr(group, "device_communicator", None)
    if objection := why_missing("vLLM", _hooks.NEEDED) or _hooks.why_unsuitable(communicator):
        return objection
    config = find(_hooks.CURRENT_CONFIG)()
    if config is not None and getattr(config.parallel_config, "use_ubatching", False):
        return "vLLM overlaps micro-batches, which the plug-in does not support"
    return None


def _counts(worker: object) -> dict[str, object] | None:
    """For `collective_rpc("userbuffers_counts")`. None where the plug-in is not in use."""
    carrier = _hooks.current_carrier()
    return None if carrier is None else carrier.counts.as_dict()
