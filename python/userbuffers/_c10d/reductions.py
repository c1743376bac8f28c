"""c10d's ops, on flat tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from userbuffers._c10d.errors import refuse
from userbuffers._c10d.tensors import store
from userbuffers._group import Group

ops = torch.ops.userbuffers


class Reduction:
    """An op that the kernels have. A `factor` scales this rank's input, and may differ by rank."""

    def __init__(self, name: str, factor: Tensor | float | None = None) -> None:
        self._name = name
        self._factor = factor

    def _scaled(self, data: Tensor) -> Tensor:
        return data if self._factor is None else (data * self._factor).to(data.dtype)

    def all_reduce(self, group: Group, data: Tensor) -> None:
        ops.all_reduce_out.default(self._scaled(data), data, self._name, group_name=group.name)

    def reduce(self, group: Group, data: Tensor, root: int) -> None:
        ops.reduce_out.default(self._scaled(data), data, root, self._name, group_name=group.name)

    def reduce_scatter(self, group: Group, whole: Tensor, part: Tensor, sizes: list[int]) -> None:
        whole = self._scaled(whole)
        if min(sizes) == max(sizes):
            ops.reduce_scatter_out.default(whole, part, self._name, group_name=group.name)
        else:
            ops.reduce_scatter_v_out.default(whole, part, sizes, self._name, group_name=group.name)


class _Bitwise(Reduction):
    """The kernels lack these, so each rank gathers all inputs and folds them."""

    def __init__(self, name: str, fold: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__(name)
        self._fold = fold
        self._tag = int.from_bytes(name.encode(), "big")  # So that the ranks must agree on the op.

    def _total(self, group: Group, data: Tensor) -> Tensor:
        parts = data.new_empty((group.world_size, data.numel()))
        ops.all_gather_out.default(data[None], parts, tag=self._tag, group_name=group.name)
        return functools.reduce(self._fold, parts.unbind())

    def all_reduce(self, group: Group, data: Tensor) -> None:
        store(data, self._total(group, data))

    def reduce(self, group: Group, data: Tensor, root: int) -> None:
        total = self._total(group, data)
        if group.rank == root:
            store(data, total)

    def reduce_scatter(self, group: Group, whole: Tensor, part: Tensor, sizes: list[int]) -> None:
        store(part, self._total(group, whole).split(sizes)[group.rank])


# By value, since hashing and comparing an op would cost each call a microsecond.
_REDUCTIONS = {
    ReduceOp.SUM.value: Reduction("sum"),
    ReduceOp.AVG.value: Reduction("avg"),
    ReduceOp.PRODUCT.value: Reduction("prod"),
    ReduceOp.MIN.value: Reduction("min"),
    ReduceOp.MAX.value: Reduction("max"),
    ReduceOp.BAND.value: _Bitwise("and", torch.bitwise_and),
    ReduceOp.BOR.value: _Bitwise("or", torch.bitwise_or),
    ReduceOp.BXOR.value: _Bitwise("xor", torch.bitwise_xor),
}


def reduction_of(op: Any, tensor: Tensor) -> Reduction:
    """`op` is a ReduceOp, and `tensor` the caller's own, which may be complex."""
    kind = op.op
    reduction = _REDUCTIONS.get(kind.value)
    if reduction is None:
        if kind.name != "PREMUL_SUM":
            refuse(f"the op {kind.name} is unknown")
        is_allowed = tensor.is_floating_point() or tensor.is_complex()
        reduction = Reduction("sum", op.__getstate__()[1])
    elif tensor.is_complex():
        is_allowed = kind.name in ("SUM", "AVG")
    else:
        is_allowed = not (isinstance(reduction, _Bitwise) and tensor.is_floating_point())
    if not is_allowed:
        refuse(f"the op {kind.name} does not take the dtype {tensor.dtype}")
    return reduction
