"""Which tensors the fused call takes. The answer does not depend on the number of rows."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

_NORMED_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_MAX_HIDDEN = 32768


def why_unfusable(rows: Tensor, residual: Tensor | None, weight: Tensor | None) -> str | None:
    """The tensors may be real, or the compiler's fakes."""
    if rows.dtype not in _NORMED_TYPES or rows.dim() < 2:
        return "a sum that is not rows of bf16, fp16 or fp32"
    hidden = rows.shape[-1]
    if not isinstance(hidden, int) or not 1 <= hidden <= _MAX_HIDDEN:
        return f"a hidden size that is not a constant from 1 to {_MAX_HIDDEN}"
    if weight is None or weight.device != rows.device or not _has_shape(weight, (hidden,)):
        return "a norm without a weight for each column"
    if weight.dtype not in (rows.dtype, torch.float32):
        return "a weight of another type"
    if residual is not None and not (
        residual.dtype == rows.dtype and _has_shape(residual, tuple(rows.shape))
    ):
        return "a residual of another shape or type"
    return None


def _has_shape(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    if torch.compiler.is_dynamo_compiling():  # It guards on the answer, and cannot trace sym_eq.
        return tuple(tensor.shape) == shape
    return statically_known_true(sym_eq(tuple(tensor.shape), shape))
