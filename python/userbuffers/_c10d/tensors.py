"""c10d treats a tensor as its elements, whatever its shape, strides or place in autograd.

The operators are stricter, so they get flat, contiguous aliases or copies.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from userbuffers import _native
from userbuffers._c10d.errors import refuse
from userbuffers._error import ErrorCode


def alias(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """Checks an argument. The alias keeps the memory even if the caller rebinds its tensor."""
    if tensor.layout is not torch.strided:
        refuse(f"{name} has the layout {tensor.layout}, but must have torch.strided")
    if tensor.device != device:
        refuse(f"{name} is on {tensor.device}, but this group's calls are on {device}")
    data = tensor.data
    if _native.is_asleep_at(data.data_ptr()):  # It may be copied before an operator sees it.
        refuse(f"{name} is in the heap of a manager that is asleep", ErrorCode.INVALID_STATE)
    return torch.view_as_real(data) if data.is_complex() else data


def alias_beside(name: str, tensor: Tensor, other: Tensor, count: int | None = None) -> Tensor:
    """The same, for a tensor that needs the dtype of the alias `other`, and `count` elements."""
    data = alias(name, tensor, other.device)
    if data.dtype is not other.dtype:
        refuse(f"{name} has the dtype {data.dtype}, but must have {other.dtype}")
    if count is not None and data.numel() != count:
        refuse(f"{name} has {data.numel()} elements, but must have {count}")
    return data


def aliases_by_rank(
    name: str, tensors: Sequence[Tensor], other: Tensor, ranks: int, count: int | None = None
) -> list[Tensor]:
    if len(tensors) != ranks:
        refuse(f"{name} has {len(tensors)} tensors, but must have one for each of {ranks} ranks")
    return [alias_beside(f"{name}[{i}]", one, other, count) for i, one in enumerate(tensors)]


def flat(tensor: Tensor) -> Tensor:
    """A view if the tensor is contiguous, and otherwise a copy."""
    return tensor.contiguous().flatten()


def room_for(output: Tensor) -> Tensor:
    """Like `flat`, for a tensor whose values are not needed."""
    return output.view(-1) if output.is_contiguous() else output.new_empty(output.numel())


def store(output: Tensor, data: Tensor) -> None:
    with torch.inference_mode():  # The caller may have been in it, on another thread.
        output.copy_(data.view(output.shape))


def write_back(output: Tensor, data: Tensor) -> None:
    """`data` is from `flat` or `room_for`."""
    if not output.is_contiguous():
        store(output, data)


def sizes_of(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def joined(tensors: Sequence[Tensor]) -> Tensor:
    sizes = sizes_of(tensors)
    whole = tensors[0].new_empty(sum(sizes))
    for part, tensor in zip(whole.split(sizes), tensors, strict=True):
        part.view(tensor.shape).copy_(tensor)
    return whole


def store_parts(outputs: Sequence[Tensor], whole: Tensor) -> None:
    for output, part in zip(outputs, whole.split(sizes_of(outputs)), strict=True):
        store(output, part)


def overlap(first: Tensor, second: Tensor) -> bool:
    """Both are contiguous."""
    return -first.nbytes < first.data_ptr() - second.data_ptr() < second.nbytes


def may_share_memory(tensors: Sequence[Tensor]) -> bool:
    """Whether any two of them span a common address, with any strides."""
    end = 0
    for x in sorted((x for x in tensors if x.numel()), key=Tensor.data_ptr):
        if x.data_ptr() < end:
            return True
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        end = x.data_ptr() + (last + 1) * x.itemsize
    return False


def is_misplaced(part: Tensor, whole: Tensor, rank: int) -> bool:
    """The operators work in place only where a part lies at its rank's position in the whole."""
    return overlap(part, whole) and part.data_ptr() != whole.data_ptr() + rank * part.nbytes
