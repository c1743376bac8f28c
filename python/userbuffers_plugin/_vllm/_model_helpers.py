"""Takes over the functions with which some of vLLM's models fuse without the compiler.

Those functions go straight to FlashInfer. A version of vLLM may lack any of them.
"""

import functools
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from userbuffers._import_hook import when_imported
from userbuffers_plugin._fusable import why_unfusable
from userbuffers_plugin._patching import find
from userbuffers_plugin._vllm import _hooks

_all_reduce = find(_hooks.ALL_REDUCE)

_PLAIN, _GEMMA = "fused_allreduce_rms_norm", "fused_allreduce_gemma_rms_norm"
_HELPERS = {
    "vllm.models.common.ops.fused_allreduce_rms_norm": _PLAIN,
    "vllm.models.deepseek_v32.nvidia.fused_ops": _PLAIN,
    "vllm.model_executor.layers.fused_allreduce_gemma_rms_norm": _GEMMA,
}


def take_over_helpers() -> None:
    for module, name in _HELPERS.items():
        when_imported(module, functools.partial(_replace, name))


def _replace(name: str, home: ModuleType) -> None:
    theirs: Any = getattr(home, name, None)
    if getattr(theirs, "__module__", None) != home.__name__:
        return

    def ours(hidden_states: Tensor, residual: Tensor | None, norm: Any) -> Any:
        if torch.compiler.is_compiling():
            return _unfused(hidden_states, residual, norm)  # The pass fuses this.
        carrier = _hooks.current_carrier()
        if carrier is None:
            return theirs(hidden_states, residual, norm)
        is_partial = getattr(norm, "variance_size_override", None) is not None
        if is_partial or why_unfusable(hidden_states, residual, norm.weight):
            return _unfused(hidden_states, residual, norm)
        return carrier.all_reduce_rms_norm(
            hidden_states, residual, norm.weight, norm.variance_epsilon, name == _GEMMA
        )

    # A model that is already imported holds the function under a name of its own.
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("vllm.") and getattr(module, "__dict__", {}).get(name) is theirs:
            setattr(module, name, ours)


def _unfused(partial: Tensor, residual: Tensor | None, norm: Any) -> Any:
    total = _all_reduce(partial)
    return (norm(total), total) if residual is None else norm(total, residual)
