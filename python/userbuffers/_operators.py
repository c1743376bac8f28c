"""The names of the operators, and access to the tensors of a call."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from userbuffers import _native  # noqa: F401 (it defines the operators)

FUNCTIONAL_FORMS = [
    "all_reduce",
    "reduce_scatter",
    "all_gather",
    "all_gather_rows",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "all_to_all",
    "all_gather_v",
    "reduce_scatter_v",
    "all_to_all_v",
    "all_reduce_rms_norm",
    "all_reduce_rms_norm_quantize",
    "all_reduce_rms_norm_extended",
    "all_reduce_rms_norm_quantize_extended",
    "dispatch",
    "combine",
    "recv",
]
OUT_FORMS = [*(f"{name}_out" for name in FUNCTIONAL_FORMS), "send_recv"]
# These write no tensor and return none.
WITHOUT_RESULT = ["barrier", "send"]
# These return the number of an open request, and cannot be compiled.
REQUESTS = ["_isend", "_irecv"]
# Every operator in which other ranks take part.
COLLECTIVES = [*FUNCTIONAL_FORMS, *OUT_FORMS, *WITHOUT_RESULT, *REQUESTS]

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

library = torch.library.Library("userbuffers", "FRAGMENT")


def overload_of(operator: str) -> Any:
    return getattr(torch.ops.userbuffers, operator).default


def twin_of(out_form: str) -> str:
    """The operator that compiled code calls in place of an `_out` form."""
    return f"_{out_form}_in_turn"


def tensors_of(
    operator: str, arguments: Arguments, keywords: Keywords
) -> Iterator[tuple[str, Tensor]]:
    """The tensors of a call in the schema's order, with names such as `input` or `inputs[0]`."""
    names = [one.name for one in overload_of(operator)._schema.arguments]
    given = {**dict(zip(names, arguments, strict=False)), **keywords}
    for name in names:
        value = given.get(name)
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                if isinstance(item, Tensor):
                    yield f"{name}[{index}]", item


def inputs_and_outputs(
    operator: str, arguments: Arguments, keywords: Keywords
) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that a call reads, and those that it overwrites."""
    written = {one.name for one in overload_of(operator)._schema.arguments if one.alias_info}
    tensors = [(name.split("[")[0], one) for name, one in tensors_of(operator, arguments, keywords)]
    return (
        [tensor for name, tensor in tensors if name not in written],
        [tensor for name, tensor in tensors if name in written],
    )
