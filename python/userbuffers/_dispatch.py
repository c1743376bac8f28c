"""What the operators do about PyTorch's lazy views and autocast."""

import functools
from typing import NoReturn

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from userbuffers import _native
from userbuffers._operators import OUT_FORMS, REQUESTS, library, tensors_of


def _refuse_lazy_view(operator: str, /, *arguments: object, **keywords: object) -> NoReturn:
    """PyTorch's own handling of them corrupts memory where an operator returns nothing."""
    tensors = tensors_of(operator, arguments, keywords)
    name = next(name for name, tensor in tensors if tensor.is_conj() or tensor.is_neg())
    raise RuntimeError(f"{name} is a conjugated or negated view, which must be resolved first")


def _is_readable(tensor: Tensor) -> bool:
    if is_fake(tensor):
        return True
    return tensor.layout is torch.strided and not _native.is_asleep_at(tensor.data_ptr())


def _autocast_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, group_name: str | None = None
) -> object:
    kind = input.device.type

    def cast(tensor: Tensor | None) -> Tensor | None:
        if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
            return tensor
        if not _is_readable(tensor):  # The operator refuses it, and says why.
            return tensor
        return tensor.to(torch.get_autocast_dtype(kind))

    tensors = [cast(tensor) for tensor in (input, weight, bias)]
    keys = torch._C.DispatchKey
    autocast = torch._C.DispatchKeySet(keys.AutocastCPU).add(keys.AutocastCUDA)
    with torch._C._ExcludeDispatchKeyGuard(autocast):
        return torch.ops.userbuffers.linear(*tensors, group_name)


def register() -> None:
    for operator in [*OUT_FORMS, *REQUESTS, "send"]:
        for key in ["Conjugate", "Negative"]:
            library.impl(operator, functools.partial(_refuse_lazy_view, operator), key)
    for key in ["AutocastCPU", "AutocastCUDA"]:
        library.impl("linear", _autocast_linear, key)
