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


@_describes("all_reduce_rms_norm")
def _norm(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    **keywords: object,
) -> tuple[Tensor, Tensor]:
    return input.new_empty(input.shape), _new_residual(input, residual)


@_describes("all_reduce_rms_norm_quantize")
def _quantize(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    quantization: str,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    global_scale: Tensor | None = None,
    *,
    scale_layout: str = "row_major",
    **keywords: object,
) -> tuple[Tensor, Tensor, Tensor]:
    quantization, scale_layout = _normalized(quantization), _normalized(scale_layout)
    hidden = input.shape[-1]
    rows = input.numel() // hidden
    if quantization == "nvfp4":
        quantized = input.new_empty((*input.shape[:-1], hidden // 2), dtype=torch.uint8)
        shape = (rows, hidden // 16)
        if scale_layout == "swizzled":
            shape = ((rows + 127) // 128 * 128, (hidden // 16 + 3) // 4 * 4)
        scales = input.new_empty(shape, dtype=torch.float8_e4m3fn)
    else:
        quantized = input.new_empty(input.shape, dtype=torch.float8_e4m3fn)
        groups = hidden // 128 if quantization == "fp8_per_group" else 1
        if quantization == "fp8_static":
            scales = input.new_empty((0,), dtype=torch.float32)
        elif scale_layout == "column_major":
            scales = input.new_empty_strided(
                (rows, groups), (1, torch.sym_max(rows, 1)), dtype=torch.float32
            )
        else:
            scales = input.new_empty((rows, groups), dtype=torch.float32)
    return quantized, scales, _new_residual(input, residual)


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
