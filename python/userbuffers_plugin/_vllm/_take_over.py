"""What changes in a vLLM worker once its ranks have agreed to use the plug-in."""

import functools
from typing import Any

from userbuffers_plugin._carrier import Carrier
from userbuffers_plugin._patching import find, wrap
from userbuffers_plugin._vllm import _hooks
from userbuffers_plugin._vllm._communicator import Collectives, put_in_front
from userbuffers_plugin._vllm._fusion import FusionPass, fingerprint
from userbuffers_plugin._vllm._model_helpers import take_over_helpers

# These passes bring a graph into the form that ours looks for, or split an all-reduce at the
# user's request. Ours comes next, and so ahead of the pass that gives all-reduces to FlashInfer.
_EARLIER_PASSES = {
    "NoOpEliminationPass",
    "AddRMSNormFusionPass",
    "SequenceParallelismPass",
    "AsyncTPPass",
}


def take_over(group: Any, carrier: Carrier) -> None:
    put_in_front(group.device_communicator, carrier, Collectives)
    # On CPUs the compiler would otherwise trace into the carrier, and save its name and counts.
    group.use_custom_op_call = True
    _wrap_hooks()
    carrier.announce(
        "the all-reduces, gathers and reduce-scatters of tensor parallelism, "
        "and fuses RMSNorm into them in compiled graphs and where the model asks for it"
    )


@functools.cache
def _wrap_hooks() -> None:
    wrap(_hooks.CACHE_FACTORS, _cache_factors)
    wrap(_hooks.CONFIGURE_PASSES, _configure_passes)
    wrap(_hooks.WARM_UP, _warm_up)
    take_over_helpers()


def _cache_factors(original: Any) -> Any:
    """Both of vLLM's compile caches hash these. Without a carrier, they are stock vLLM's."""
    if _hooks.current_carrier() is None:
        return original()
    return {**original(), "USERBUFFERS_PLUGIN": fingerprint()}


def _configure_passes(original: Any, manager: Any, /, *arguments: Any, **keywords: Any) -> None:
    original(manager, *arguments, **keywords)
    if _hooks.current_carrier() is not None:
        names = [type(one).__name__ for one in manager.passes]
        earlier = [place for place, name in enumerate(names) if name in _EARLIER_PASSES]
        group_name = find(_hooks.CURRENT_GROUP)().unique_name
        manager.passes.insert(max(earlier, default=-1) + 1, FusionPass(group_name))


def _warm_up(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """The graphs of this step are the ones that serve. vLLM captures others earlier, only to
    measure them, and a registration would keep their memory from the KV cache."""
    carrier = _hooks.current_carrier()
    if carrier is None:
        return original(*arguments, **keywords)
    carrier.forget_graph_inputs()
    result = original(*arguments, **keywords)
    carrier.register_graph_inputs()
    return result
