"""The ways in which programs call a ProcessGroup's methods, which PyTorch has as overloads."""

import dataclasses
import datetime
from typing import Any

from torch import Tensor
from torch.distributed import ReduceOp

_UNSET = datetime.timedelta(milliseconds=-1)


@dataclasses.dataclass
class _Options:
    """It stands in for any of c10d's options, whose names it has."""

    reduceOp: Any  # noqa: N815
    rootRank: int  # noqa: N815
    timeout: datetime.timedelta
    asyncOp: bool = True  # noqa: N815


def options_of(
    *given: Any, opts: Any = None, op: Any = ReduceOp.SUM, root: int = 0, timeout: Any = None
) -> Any:
    """A call takes its options as one object, or a root, an op and a time-out one by one."""
    for value in given:
        if isinstance(value, int):
            root = value
        elif isinstance(value, datetime.timedelta):
            timeout = value
        elif hasattr(value, "asyncOp"):
            return value
        elif value is not None:
            op = value
    return opts or _Options(ReduceOp(op), root, _UNSET if timeout is None else timeout)


def listed(tensors: Any) -> Any:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def nested(tensors: Any) -> Any:
    return [tensors] if tensors and isinstance(tensors[0], Tensor) else tensors


def as_given(argument: Any) -> Any:
    return argument


def _take_operands(keywords: dict[str, Any]) -> list[Any]:
    """Their names differ by overload, but not their order: outputs come before inputs, and the
    split sizes come last."""
    names = [name for name in keywords if name.startswith(("tensor", "output", "input"))]
    names.sort(key=lambda name: ("split" in name, name.startswith("input")))
    return [keywords.pop(name) for name in names]


def with_short_forms(method: Any, *forms: Any) -> Any:
    """`forms` normalise the arguments that come before the options."""

    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) < len(forms):
            arguments = (*arguments, *_take_operands(keywords))
        own = [form(argument) for form, argument in zip(forms, arguments, strict=False)]
        return method(self, *own, options_of(*arguments[len(forms) :], **keywords))

    return call
