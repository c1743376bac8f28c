"""c10d's collectives, as calls of the operators.

Each function checks its arguments at once, and gives a job that makes the calls. The job may run
later, on another thread or stream.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from userbuffers._c10d.errors import refuse
from userbuffers._c10d.reductions import reduction_of
from userbuffers._c10d.tensors import (
    alias,
    alias_beside,
    aliases_by_rank,
    flat,
    is_misplaced,
    joined,
    may_share_memory,
    overlap,
    room_for,
    sizes_of,
    store,
    store_parts,
    write_back,
)
from userbuffers._error import ErrorCode
from userbuffers._group import Group

Job = Callable[[], None]
Tensors = Sequence[Tensor]

ops = torch.ops.userbuffers


def _check_root(group: Group, root: int) -> None:
    if not 0 <= root < group.world_size:
        refuse(f"the root is {root}, but must be from 0 to {group.world_size - 1}")


def one_after_another(jobs: list[Job]) -> Job:
    def job() -> None:
        for one in jobs:
            one()

    return job


def all_reduce(group: Group, tensor: Tensor, op: Any) -> Job:
    if tensor.is_sparse:
        return _all_reduce_sparse(group, tensor, op)
    reduction, own = reduction_of(op, tensor), alias("the tensor", tensor, group.device)

    def job() -> None:
        data = flat(own)
        reduction.all_reduce(group, data)
        write_back(own, data)

    return job


def all_reduce_coalesced(group: Group, tensors: Tensors, op: Any) -> Job:
    """An element that several of the tensors hold is reduced once, as under gloo."""
    aliases = [alias(f"the tensors[{i}]", one, group.device) for i, one in enumerate(tensors)]
    if not may_share_memory(aliases):
        return one_after_another([all_reduce(group, one, op) for one in tensors])
    reductions = [reduction_of(op, one) for one in tensors]

    def job() -> None:
        copies = [joined([own]) for own in aliases]
        for reduction, own, data in zip(reductions, aliases, copies, strict=True):
            reduction.all_reduce(group, data)
            store(own, data)

    return job


def _all_reduce_sparse(group: Group, tensor: Tensor, op: Any) -> Job:
    """Every rank gathers all entries, and adds those with the same index."""
    if not tensor.is_cpu or op.op != ReduceOp.SUM:
        refuse("a sparse tensor must be on the CPU, and its op SUM", ErrorCode.UNSUPPORTED)

    def job() -> None:
        own, name, ranks = tensor.detach().coalesce(), group.name, group.world_size
        # The empty tensor makes the ranks agree on the shape.
        ops.broadcast(torch.empty((0, *own.shape), dtype=own.dtype), 0, group_name=name)
        sizes = ops.all_gather(torch.tensor([own._nnz()]), ranks, group_name=name).tolist()
        indices = ops.all_gather_v(own.indices().t(), sizes, group_name=name).t()
        values = ops.all_gather_v(own.values(), sizes, group_name=name)
        total = torch.ops.aten.sparse_coo_tensor.indices_size(indices, values, own.shape)
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(total.coalesce())

    return job


def reduce(group: Group, tensor: Tensor, root: int, op: Any) -> Job:
    _check_root(group, root)
    reduction, own = reduction_of(op, tensor), alias("the tensor", tensor, group.device)

    def job() -> None:
        data = flat(own)
        reduction.reduce(group, data, root)
        if group.rank == root:
            write_back(own, data)

    return job


def broadcast(group: Group, tensor: Tensor, root: int) -> Job:
    _check_root(group, root)
    own = alias("the tensor", tensor, group.device)

    def job() -> None:
        data = flat(own)
        ops.broadcast_out.default(data, data, root, group_name=group.name)
        if group.rank != root:
            write_back(own, data)

    return job


def all_gather_single(group: Group, output: Tensor, input: Tensor) -> Job:
    input = alias("the input", input, group.device)
    output = alias_beside("the output", output, input, input.numel() * group.world_size)

    def job() -> None:
        part, whole = flat(input), room_for(output)
        if is_misplaced(part, whole, group.rank):
            part = part.clone()
        ops.all_gather_out.default(part, whole, group_name=group.name)
        write_back(output, whole)

    return job


def all_gather(group: Group, outputs: Tensors, input: Tensor) -> Job:
    input = alias("the input", input, group.device)
    outputs = aliases_by_rank("the output list", outputs, input, group.world_size)
    alias_beside("this rank's output", outputs[group.rank], input, input.numel())
    sizes = sizes_of(outputs)

    def job() -> None:
        whole = input.new_empty(sum(sizes))
        if min(sizes) == max(sizes):
            ops.all_gather_out.default(flat(input), whole, group_name=group.name)
        else:
            ops.all_gather_v_out.default(flat(input), whole, sizes, group_name=group.name)
        store_parts(outputs, whole)

    return job


def gather(group: Group, outputs: Tensors | Tensor, input: Tensor, root: int) -> Job:
    """`outputs` is a list, or one tensor for all parts. Only the root's counts."""
    _check_root(group, root)
    input = alias("the input", input, group.device)
    count, ranks = input.numel(), group.world_size
    parts = []
    if group.rank == root:
        parts = (
            [alias_beside("the output", outputs, input, count * ranks)]
            if isinstance(outputs, Tensor)
            else aliases_by_rank("the output list", outputs, input, ranks, count)
        )

    def job() -> None:
        whole = input.new_empty(count * ranks if parts else 0)
        ops.gather_out.default(flat(input), whole, root, group_name=group.name)
        if parts:
            store_parts(parts, whole)

    return job


def scatter(group: Group, output: Tensor, inputs: Tensors, root: int) -> Job:
    _check_root(group, root)
    output = alias("the output", output, group.device)
    count, ranks, is_root = output.numel(), group.world_size, group.rank == root
    inputs = aliases_by_rank("the input list", inputs, output, ranks, count) if is_root else []

    def job() -> None:
        whole = joined(inputs) if is_root else output.new_empty(1).expand(count * ranks)
        part = room_for(output)
        ops.scatter_out.default(whole, part, root, group_name=group.name)
        write_back(output, part)

    return job


def reduce_scatter_single(group: Group, output: Tensor, input: Tensor, op: Any) -> Job:
    reduction, output = reduction_of(op, output), alias("the output", output, group.device)
    input = alias_beside("the input", input, output, output.numel() * group.world_size)

    def job() -> None:
        whole, part = flat(input), room_for(output)
        if is_misplaced(part, whole, group.rank):
            whole = whole.clone()
        reduction.reduce_scatter(group, whole, part, [part.numel()] * group.world_size)
        write_back(output, part)

    return job


def reduce_scatter(group: Group, output: Tensor, inputs: Tensors, op: Any) -> Job:
    reduction, output = reduction_of(op, output), alias("the output", output, group.device)
    inputs = aliases_by_rank("the input list", inputs, output, group.world_size)
    alias_beside("this rank's input", inputs[group.rank], output, output.numel())

    def job() -> None:
        part = room_for(output)
        reduction.reduce_scatter(group, joined(inputs), part, sizes_of(inputs))
        write_back(output, part)

    return job


def _counts_of(name: str, tensor: Tensor, rows: Sequence[int], ranks: int) -> list[int]:
    """The elements of each rank's part. Without `rows`, the parts are equal."""
    if tensor.dim() == 0:
        refuse(f"{name} has no dimension to split")
    split = list(rows) or [len(tensor) // ranks] * ranks
    if len(split) != ranks or min(split) < 0 or sum(split) != len(tensor):
        how = f"as {split}" if rows else "evenly"
        refuse(f"{name} has {len(tensor)} rows, which cannot be split {how} among {ranks} ranks")
    return [size * tensor.shape[1:].numel() for size in split]


def all_to_all_single(
    group: Group,
    output: Tensor,
    input: Tensor,
    output_rows: Sequence[int],
    input_rows: Sequence[int],
) -> Job:
    input = alias("the input", input, group.device)
    output = alias_beside("the output", output, input)
    sent = _counts_of("the input", input, input_rows, group.world_size)
    received = _counts_of("the output", output, output_rows, group.world_size)

    def job() -> None:
        source, target = flat(input), room_for(output)
        if overlap(source, target):
            source = source.clone()
        ops.all_to_all_v_out.default(source, target, sent, received, group_name=group.name)
        write_back(output, target)

    return job


def all_to_all(group: Group, outputs: Tensors, inputs: Tensors) -> Job:
    first = alias("the first tensor", [*inputs, *outputs][0], group.device)
    inputs = aliases_by_rank("the input list", inputs, first, group.world_size)
    outputs = aliases_by_rank("the output list", outputs, first, group.world_size)
    sent, received = sizes_of(inputs), sizes_of(outputs)

    def job() -> None:
        whole = first.new_empty(sum(received))
        ops.all_to_all_v_out.default(joined(inputs), whole, sent, received, group_name=group.name)
        store_parts(outputs, whole)

    return job
