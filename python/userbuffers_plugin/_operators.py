"""Helps to define the operators that stand for the plug-in's calls in an engine's compiled code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def define(
    library: torch.library.Library,
    name: str,
    schema: str,
    run: Callable[..., object],
    fake: Callable[..., object],
) -> Any:
    """An operator that calls `run` on any device. The compiler sees only what `fake` returns."""
    library.define(name + schema)
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{library.ns}::{name}", fake, lib=library)
    return getattr(getattr(torch.ops, library.ns), name).default


def fake_norm(input: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    """The shapes and strides of what `Carrier.all_reduce_rms_norm` returns."""
    return input.new_empty(input.shape), input.new_empty(input.shape)
