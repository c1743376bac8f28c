"""The shapes and types of the operators' results, for the compiler."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from userbuffers._names import get_group, is_initialized
from userbuffers._operators import (
    COLLECTIVES,
    OUT_FORMS,
    REQUESTS,
    WITHOUT_RESULT,
    library,
    overload_of,
    tensors_of,
    twin_of,
)
from userbuffers._refusals import count_refusal
from userbuffers._requests import NOT_COMPILED

_fakes: dict[str, Callable[..., object]] = {}

# The elements that share a scale, where that is not a whole row, and the scale's dtype.
_SCALES = {
    "fp8_per_group": (128, torch.float32),
    "nvfp4": (16, torch.float8_e4m3fn),
    "mxfp8": (32, torch.float8_e8m0fnu),
}


def _on_one_device(operator: str, fake: Callable[..., object]) -> Callable[..., object]:
    """PyTorch runs the fake as soon as one tensor is on `meta`, which would skip a real call."""

    def checked(*arguments: object, **keywords: Any) -> object:
        tensors = dict(tensors_of(operator, arguments, keywords))
        for (name, tensor), (next_name, other) in itertools.pairwise(tensors.items()):
            if other.device != tensor.device:
                raise RuntimeError(
                    f"{next_name} is on {other.device}, but {name} is on {tensor.device}"
                )
        # All ranks may work out shapes on meta tensors, but none may do so while its peers reduce.
        is_skipped = any(
            one.is_meta and not isinstance(one, FakeTensor) for one in tensors.values()
        )
        if is_skipped and operator in COLLECTIVES and is_initialized(keywords.get("group_name")):
            count_refusal(keywords.get("group_name"), ValueError("its tensors are on meta"))
        return fake(*arguments, **keywords)

    return checked


def _describes(*operators: str) -> Callable[[Callable[..., object]], None]:
    return lambda fake: _fakes.update(dict.fromkeys(operators, fake))


def _with_first_size(tensor: Tensor, size: int) -> Tensor:
    return tensor.new_empty((size, *tensor.shape[1:]))


def _new_residual(input: Tensor, residual: Tensor | None) -> Tensor:
    return input.new_empty((input if residual is None else residual).shape)


@_describes("create_userbuffers_tensor")
def _create(shape: Sequence[int], dtype: torch.dtype, group_name: str | None = None) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=get_group(group_name).device)


@_describes("recv")
def _recv(
    shape: Sequence[int],
    dtype: torch.dtype,
    peer: int,
    *,
    group_name: str | None = None,
    **keywords: object,
) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=get_group(group_name).device)


@_describes("linear")
def _linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, group_name: str | None = None
) -> Tensor:
    return input.new_empty((*input.shape[:-1], weight.shape[0]))


@_describes("all_reduce", "broadcast", "reduce", "all_to_all")
def _same_shape(input: Tensor, *arguments: object, **keywords: object) -> Tensor:
    return input.new_empty(input.shape)


@_describes("reduce_scatter", "scatter")
def _split(input: Tensor, world_size: int, *arguments: object, **keywords: object) -> Tensor:
    return _with_first_size(input, input.shape[0] // world_size)


@_describes("all_gather", "gather")
def _joined(input: Tensor, world_size: int, *arguments: object, **keywords: object) -> Tensor:
    return _with_first_size(input, input.shape[0] * world_size)


@_describes("all_gather_rows")
def _all_gather_rows(input: Tensor, rows: int, **keywords: object) -> Tensor:
    return _with_first_size(input, rows)


@_describes("all_gather_v")
def _all_gather_v(input: Tensor, sizes: Sequence[int], **keywords: object) -> Tensor:
    return _with_first_size(input, sum(sizes))


@_describes("reduce_scatter_v")
def _reduce_scatter_v(
    input: Tensor, sizes: Sequence[int], rank: int, op: str = "sum", **keywords: object
) -> Tensor:
    if not 0 <= rank < len(sizes):
        raise RuntimeError(f"rank is {rank}, but sizes has {len(sizes)} entries")
    return _with_first_size(input, sizes[rank])


@_describes("all_to_all_v")
def _all_to_all_v(
    input: Tensor, send_sizes: Sequence[int], recv_sizes: Sequence[int], **keywords: object
) -> Tensor:
    return _with_first_size(input, sum(recv_sizes))


@_describes("dispatch")
def _dispatch(
    inputs: Sequence[Tensor],
    expert_ids: Tensor,
    experts: int,
    capacity: int,
    world_size: int,
    *,
    group_name: str | None = None,
    **keywords: object,
) -> tuple[list[Tensor], Tensor, Tensor]:
    group, rows = get_group(group_name), world_size * capacity
    if world_size != group.world_size:
        raise RuntimeError(
            f"world_size is {world_size}, but the group has {group.world_size} ranks"
        )
    size = group.routing_size(experts, capacity, int(expert_ids.shape[-1]))
    return (
        [_with_first_size(input, rows) for input in inputs],
        _with_first_size(expert_ids, rows),
        expert_ids.new_empty(size, dtype=torch.int64),
    )


@_describes("combine")
def _combine(
    input: Tensor, routing: Tensor, expert_ids: Tensor, experts: int, **keywords: object
) -> Tensor:
    return _with_first_size(input, expert_ids.shape[0])


@_describes(*REQUESTS)
def _request(*arguments: object, **keywords: object) -> NoReturn:
    raise RuntimeError(NOT_COMPILED)


@_describes("all_reduce_rms_norm", "all_reduce_rms_norm_extended")
def _norm(
    input: Tensor | None,
    weight: Tensor,
    epsilon: float,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    pre_weight: Tensor | None = None,
    expert_rows: Tensor | None = None,
    row_indices: Tensor | None = None,
    router_weights: Tensor | None = None,
    **keywords: object,
) -> tuple[Tensor, Tensor]:
    sums = _partial_sums(input, expert_rows, row_indices)
    return sums.new_empty(sums.shape), _new_residual(sums, residual)


@_describes("all_reduce_rms_norm_quantize", "all_reduce_rms_norm_quantize_extended")
def _quantize(
    input: Tensor | None,
    weight: Tensor,
    epsilon: float,
    quantization: str,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    global_scale: Tensor | None = None,
    pre_weight: Tensor | None = None,
    expert_rows: Tensor | None = None,
    row_indices: Tensor | None = None,
    router_weights: Tensor | None = None,
    *,
    scale_layout: str = "row_major",
    **keywords: object,
) -> tuple[Tensor, Tensor, Tensor]:
    sums = _partial_sums(input, expert_rows, row_indices)
    quantization = _normalized(quantization)
    if quantization == "nvfp4":
        quantized = sums.new_empty((*sums.shape[:-1], sums.shape[-1] // 2), dtype=torch.uint8)
    else:
        quantized = sums.new_empty(sums.shape, dtype=torch.float8_e4m3fn)
    scales = _new_scales(sums, quantization, _normalized(scale_layout))
    return quantized, scales, _new_residual(sums, residual)


def _partial_sums(
    input: Tensor | None, expert_rows: Tensor | None, row_indices: Tensor | None
) -> Tensor:
    if (expert_rows is None) != (row_indices is None):
        raise RuntimeError("expert_rows and row_indices must be given together")
    if expert_rows is not None and row_indices is not None:
        return expert_rows.new_empty((*row_indices.shape[:-1], expert_rows.shape[-1]))
    if input is None:
        raise RuntimeError("input and expert_rows are both None")
    return input


def _new_scales(input: Tensor, quantization: str, layout: str) -> Tensor:
    if quantization == "fp8_static":
        return input.new_empty((0,), dtype=torch.float32)
    hidden = input.shape[-1]
    rows = input.numel() // hidden
    group, dtype = _SCALES.get(quantization, (hidden, torch.float32))
    groups = hidden // group
    if layout == "swizzled":
        return input.new_empty((_round_up(rows, 128), _round_up(groups, 4)), dtype=dtype)
    if layout == "column_major":
        return input.new_empty_strided((rows, groups), (1, torch.sym_max(rows, 1)), dtype=dtype)
    if layout == "packed":
        shape, strides = (rows, (groups + 3) // 4), (1, _round_up(rows, 4))
        return input.new_empty_strided(shape, strides, dtype=torch.int32)
    return input.new_empty((rows, groups), dtype=dtype)


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def _normalized(choice: str) -> str:
    return choice.strip().lower().replace("-", "_")


@_describes("_begin_turn")
def _begin_turn(input: Tensor) -> Tensor:
    return input.new_empty(0)


@_describes(*WITHOUT_RESULT, *OUT_FORMS, *map(twin_of, OUT_FORMS), "_end_turn")
def _nothing(*arguments: object, **keywords: object) -> None:
    return None


def register() -> None:
    for operator, fake in _fakes.items():
        checked = _on_one_device(operator, fake)
        torch.library.register_fake(f"userbuffers::{operator}", checked, lib=library)
        # Tracing runs any other operator for real if its tensors are constants, and the peers
        # would take that for this rank's next call. The stable interface cannot set tags.
        overload = overload_of(operator)
        overload._tags = [*overload.tags, torch.Tag.nondeterministic_seeded]
