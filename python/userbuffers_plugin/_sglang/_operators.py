"""The operators through which SGLang's layers reach the plug-in.

SGLang may compile a model, and the compiler must not look into a carrier. Each operator finds its
group by SGLang's name for it when it runs, so compiled code holds no address or state of ours.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from userbuffers_plugin._operators import define, fake_norm

_library = torch.library.Library("userbuffers_sglang", "DEF")

groups: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
"""The groups that use the plug-in, by name."""


def _all_reduce(input: Tensor, group_name: str) -> Any:
    return groups[group_name].userbuffers_all_reduce(input)


def _all_gather(output: Tensor, input: Tensor, group_name: str) -> None:
    groups[group_name]._all_gather_into_tensor(output, input)


def _reduce_scatter(output: Tensor, input: Tensor, group_name: str) -> None:
    groups[group_name]._reduce_scatter_tensor(output, input)


def _norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    epsilon: float,
    one_plus_weight: bool,
    group_name: str,
) -> Any:
    carrier = groups[group_name].userbuffers_carrier
    return carrier.all_reduce_rms_norm(input, residual, weight, epsilon, one_plus_weight)


_INTO_OUTPUT = "(Tensor(a!) output, Tensor input, str group_name) -> ()"
ALL_GATHER = define(_library, "all_gather", _INTO_OUTPUT, _all_gather, lambda *_: None)
REDUCE_SCATTER = define(_library, "reduce_scatter", _INTO_OUTPUT, _reduce_scatter, lambda *_: None)
ALL_REDUCE = define(
    _library,
    "all_reduce",
    "(Tensor input, str group_name) -> Tensor",
    _all_reduce,
    lambda input, _: torch.empty_like(input),
)
NORM = define(
    _library,
    "all_reduce_rms_norm",
    "(Tensor input, Tensor? residual, Tensor weight, float epsilon, bool one_plus_weight, "
    "str group_name) -> (Tensor, Tensor)",
    _norm,
    fake_norm,
)
