"""The plug-in for SGLang. It changes nothing until all ranks of a group have agreed to use it."""

import functools
from typing import Any

from userbuffers_plugin._patching import why_missing, wrap
from userbuffers_plugin._sglang import _hooks
from userbuffers_plugin._sglang._hooks import logger
from userbuffers_plugin._start import start, warn_of_declining

_UNSUPPORTED_ARGUMENTS = {
    "elastic_ep_backend": "lets ranks leave and join",
    "enable_pdmux": "runs prefill and decode side by side on parts of a GPU",
    "cuda_graph_persistence": "keeps CUDA graphs from one run to the next",
}


@functools.cache
def install() -> None:
    if objection := why_missing("SGLang", [_hooks.GROUP]):
        warn_of_declining(logger, objection)
        return
    wrap(f"{_hooks.GROUP}.__init__", _make_group)


def _make_group(original: Any, group: Any, /, *arguments: Any, **keywords: Any) -> None:
    """A worker makes its groups before it loads the model and measures its free memory."""
    original(group, *arguments, **keywords)
    if group.unique_name.partition(":")[0] != "tp" or group.world_size == 1:
        return
    objection = why_missing("SGLang", _hooks.needed())
    if objection is None and (unsupported := _why_arguments_are_unsupported()):
        # All ranks have the same arguments, and a rank that joins later has nobody to confer with.
        if group.rank_in_group == 0:
            warn_of_declining(logger, unsupported)
        return
    carrier = start(group.cpu_group, group.device, logger, objection)
    if carrier is not None:
        from userbuffers_plugin._sglang._take_over import take_over

        take_over(group, carrier)


def _why_arguments_are_unsupported() -> str | None:
    for name, effect in _UNSUPPORTED_ARGUMENTS.items():
        if _hooks.server_argument(name):
            flag = "--" + name.replace("_", "-")
            return f"under {flag} SGLang {effect}, which the plug-in does not support"
    return None
