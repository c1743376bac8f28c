"""The operators that the fusion pass puts into vLLM's graphs.

They find their group when they run, so a saved graph holds no name or address of the process that
compiled it. Like vLLM's all-reduce they are pure functions to the compiler. The library's own
operators are ordered, and an ordered operator cannot be added to a graph that is already traced.
"""

from typing import Any

import torch
from torch import Tensor

from userbuffers_plugin._carrier import Carrier
from userbuffers_plugin._operators import define, fake_norm
from userbuffers_plugin._vllm._hooks import current_carrier

_library = torch.library.Library("userbuffers_vllm", "DEF")


def _carrier() -> Carrier:
    carrier = current_carrier()
    if carrier is None:
        raise RuntimeError("this graph was compiled for userbuffers, which its group does not use")
    return carrier


def _fake_norm_fp8(
    input: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float, scale: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    matrix = input.flatten(0, -2).shape
    scales = (matrix[0], 1) if scale is None else (0,)
    return (
        input.new_empty(matrix, dtype=torch.float8_e4m3fn),
        input.new_empty(scales, dtype=torch.float32),
        input.new_empty(input.shape),
    )


def _define(name: str, schema: str, fake: Any) -> Any:
    """The operator calls the carrier's method of the same name."""
    method = getattr(Carrier, name)
    return define(_library, name, schema, lambda *given: method(_carrier(), *given), fake)


_PARAMETERS = "Tensor input, Tensor? residual, Tensor weight, float epsilon"
NORM = _define("all_reduce_rms_norm", f"({_PARAMETERS}) -> (Tensor, Tensor)", fake_norm)
NORM_FP8 = _define(
    "all_reduce_rms_norm_fp8",
    f"({_PARAMETERS}, Tensor? scale) -> (Tensor, Tensor, Tensor)",
    _fake_norm_fp8,
)
