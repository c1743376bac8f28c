"""Gives an all-reduce, the residual's addition and the RMSNorm after them to the fused call.

SGLang fuses in its layers. A layer that holds a partial sum asks a gate whether FlashInfer can
fuse, and if so passes the partial sum to its norm. The plug-in opens that gate for batches of every
size, and takes the norm's side of the bargain: whatever it is given there, it adds up.
"""

from typing import Any

from torch import Tensor

from userbuffers_plugin._fusable import why_unfusable
from userbuffers_plugin._patching import find, wrap
from userbuffers_plugin._sglang import _hooks, _operators

_current_groups = find(_hooks.CURRENT_GROUPS)
_PlainNorm, _GemmaNorm = find(_hooks.PLAIN_NORM), find(_hooks.GEMMA_NORM)

# With any of these set, a norm computes something other than the fused call does.
_OTHER_ARITHMETIC = (
    "cast_x_before_out_mul",
    "fp32_residual",
    "override_orig_dtype",
    "variance_size_override",
)


def take_over_fusion() -> None:
    wrap(_hooks.FUSED_NORM, _sum_and_norm)
    if _hooks.has_boundaries():
        wrap(_hooks.BOUNDARY_GATE, _gate)
    else:
        wrap(_hooks.COMMUNICATOR_GATE, _gate)
        wrap(_hooks.PUTS_OFF_SUM, _puts_off_sum)


def _fusing_group() -> Any:
    """The tensor-parallel group, if it uses the plug-in and both halves of a layer sum over it.

    Otherwise None, and fusion stays SGLang's affair. A draft model may have groups of its own, so
    the answer can differ from call to call.
    """
    groups = _current_groups()
    group = groups.tp_group
    if not getattr(group, "userbuffers_fuses", False) or groups.attn_tp_group is not group:
        return None
    return group if groups.moe_tp_group is group or groups.moe_ep_group is group else None


def _gate(original: Any, batch_size: int) -> Any:
    return original(batch_size) if _fusing_group() is None else batch_size > 0


def _puts_off_sum(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """SGLang 0.5 would leave an MLP's sum to the next layer's norm whenever the gate is open.

    It passes that partial sum on as an ordinary tensor, which some models read between layers or
    send to the next pipeline stage. So each layer completes its own sum. SGLang 1.0 needs no such
    care, since it completes a sum for any reader that comes before the norm.
    """
    return _fusing_group() is None and original(*arguments, **keywords)


def _sum_and_norm(
    original: Any,
    norm: Any,
    partial: Tensor,
    residual: Tensor | None,
    addition: Tensor | None,
    /,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """The normed rows and the new residual. SGLang counts on the old residual staying as it is."""
    group = _fusing_group()
    if group is None:
        return original(norm, partial, residual, addition, *arguments, **keywords)
    if addition is not None:
        residual = addition if residual is None else residual + addition
    if _is_fusable(norm, partial, residual):
        is_gemma = type(norm) is _GemmaNorm
        return _operators.NORM(
            partial, residual, norm.weight, norm.variance_epsilon, is_gemma, group.unique_name
        )
    total = group.all_reduce(partial)
    return (norm(total), total) if residual is None else norm(total, residual.clone())


def _is_fusable(norm: Any, partial: Tensor, residual: Tensor | None) -> bool:
    return (
        type(norm) in (_PlainNorm, _GemmaNorm)  # A subclass may compute anything.
        and not any(getattr(norm, option, None) for option in _OTHER_ARITHMETIC)
        and why_unfusable(partial, residual, norm.weight) is None
    )
