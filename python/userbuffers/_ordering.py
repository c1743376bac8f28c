"""Makes compiled code issue every collective, in the order of the program.

PyTorch chains the calls of "ordered" operators together, and then neither drops, merges nor swaps
them. It cannot do that for an operator that mutates. So while it traces, each `_out` call becomes:

    turn = _begin_turn(input)           # Ordered.
    _all_reduce_out_in_turn(turn, ...)  # It needs `turn`, so it cannot come earlier.
    _end_turn([turn, *outputs])         # Ordered. It needs what the call wrote, so it comes later.

The call counts as writing `turn` too, since a batch of sends may have no output.
"""

import functools
import traceback
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils._pytree import tree_map_only

from userbuffers._operators import (
    FUNCTIONAL_FORMS,
    OUT_FORMS,
    WITHOUT_RESULT,
    Arguments,
    Keywords,
    inputs_and_outputs,
    library,
    overload_of,
    twin_of,
)

ORDERED = [
    *FUNCTIONAL_FORMS,
    *WITHOUT_RESULT,
    "create_userbuffers_tensor",
    "_begin_turn",
    "_end_turn",
]

# The modules of PyTorch that trace a branch or a loop as a graph of its own, outside the chain.
_CONTROL_FLOW = {
    "torch._higher_order_ops.cond": "torch.cond",
    "torch._higher_order_ops.while_loop": "torch.while_loop",
    "torch._higher_order_ops.map": "torch's map",
    "torch._higher_order_ops.scan": "torch's scan",
}


def _refuse_control_flow(operator: str) -> None:
    """PyTorch would otherwise fail much later, with a message about its own internals."""
    for frame, _ in traceback.walk_stack(None):
        if construct := _CONTROL_FLOW.get(frame.f_globals.get("__name__", "")):
            raise RuntimeError(
                f"userbuffers.{operator} cannot be compiled inside {construct}, where PyTorch does "
                "not keep collectives in order; call it outside, or branch and loop in Python"
            )


def _would_be_misplaced(output: Tensor) -> bool:
    """To let an operator write a view, PyTorch finds the view again from its base. That goes wrong
    for a base that does not start its storage, such as a slice that was passed into the graph."""
    from torch._higher_order_ops.auto_functionalize import get_base
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    base = get_base(output)
    return base is not None and not statically_known_true(base.storage_offset() == 0)


def _call_in_turn(operator: str, arguments: Arguments, keywords: Keywords) -> None:
    inputs, outputs = inputs_and_outputs(operator, arguments, keywords)
    copies = {id(output): output.clone() for output in outputs if _would_be_misplaced(output)}
    arguments, keywords, written = tree_map_only(
        Tensor, lambda tensor: copies.get(id(tensor), tensor), (arguments, keywords, outputs)
    )
    tensors = [*inputs, *outputs]
    turn = overload_of("_begin_turn")(tensors[0] if tensors else torch.empty(0))
    overload_of(twin_of(operator))(turn, *arguments, **keywords)
    overload_of("_end_turn")([turn, *written])
    for output, result in zip(outputs, written, strict=True):
        if result is not output:
            output.copy_(result)


def _trace(
    operator: str, mode: Any, overload: Any, types: object, arguments: Arguments, keywords: Keywords
) -> Any:
    _refuse_control_flow(operator)
    if operator not in OUT_FORMS:
        return mode.__torch_dispatch__(overload, types, arguments, keywords)
    with mode:
        return _call_in_turn(operator, arguments, keywords)


def register() -> None:
    for operator in ORDERED:
        name = f"userbuffers::{operator}"
        torch.library._register_effectful_op(name, EffectType.ORDERED, lib=library)
    for operator in [*ORDERED, *OUT_FORMS]:
        name, rule = f"userbuffers::{operator}", functools.partial(_trace, operator)
        torch.library.register_torch_dispatch(name, FunctionalTensorMode, rule, lib=library)
