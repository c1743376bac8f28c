"""The backend as a whole ProcessGroup, for PyTorch before 2.16.

Up to 2.13 a Backend cannot be written in Python, and up to 2.15 its works never show as completed.
This class supplies what a ProcessGroup would ask its backend for, and the calls' short forms.
"""

import dataclasses
import datetime
import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import (
    PrefixStore,
    _allow_inflight_collective_as_graph_input,
    _register_work,
    _resolve_process_group,
)
from torch.distributed import ReduceOp, distributed_c10d

from userbuffers._c10d import NAME
from userbuffers._c10d.member import Member
from userbuffers._c10d.methods import Methods, Result
from userbuffers._c10d.work import RegisteredWork
from userbuffers._import_hook import when_imported

_UNSET = datetime.timedelta(milliseconds=-1)


@dataclasses.dataclass
class _Options:
    """It stands in for any of c10d's options, whose names it has."""

    reduceOp: Any  # noqa: N815
    rootRank: int  # noqa: N815
    timeout: datetime.timedelta
    asyncOp: bool = True  # noqa: N815


def _options(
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


def _listed(tensors: Any) -> Any:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _nested(tensors: Any) -> Any:
    return [tensors] if tensors and isinstance(tensors[0], Tensor) else tensors


def _as_given(argument: Any) -> Any:
    return argument


def _with_short_forms(method: Any, *forms: Any) -> Any:
    """`forms` normalise the arguments that come before the options."""

    def call(self: Methods, *arguments: Any, **keywords: Any) -> Any:
        own = [form(argument) for form, argument in zip(forms, arguments, strict=False)]
        return method(self, *own, _options(*arguments[len(forms) :], **keywords))

    return call


class ProcessGroup(Methods, dist.ProcessGroup):  # type: ignore[misc]
    allreduce = _with_short_forms(Methods.allreduce, _listed)
    allreduce_coalesced = _with_short_forms(Methods.allreduce_coalesced, _as_given)
    reduce = _with_short_forms(Methods.reduce, _listed)
    broadcast = _with_short_forms(Methods.broadcast, _listed)
    allgather = _with_short_forms(Methods.allgather, _nested, _listed)
    allgather_coalesced = _with_short_forms(Methods.allgather_coalesced, _as_given, _as_given)
    gather = _with_short_forms(Methods.gather, _nested, _listed)
    scatter = _with_short_forms(Methods.scatter, _listed, _nested)
    reduce_scatter = _with_short_forms(Methods.reduce_scatter, _listed, _nested)
    alltoall = _with_short_forms(Methods.alltoall, _as_given, _as_given)
    barrier = _with_short_forms(Methods.barrier)

    # PyTorch 2.13 renamed these.
    all_gather_single = _allgather_base = _with_short_forms(
        Methods.all_gather_single, _as_given, _as_given
    )
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _with_short_forms(
        Methods.all_gather_single_coalesced, _as_given, _as_given
    )
    reduce_scatter_single = _reduce_scatter_base = _with_short_forms(
        Methods.reduce_scatter_single, _as_given, _as_given
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _with_short_forms(
        Methods.reduce_scatter_single_coalesced, _as_given, _as_given
    )
    all_to_all_single = alltoall_base = _with_short_forms(
        Methods.all_to_all_single, _as_given, _as_given, _as_given, _as_given
    )

    gather_single = gather_into_tensor = _with_short_forms(
        Methods.gather_single, _as_given, _as_given
    )

    options = None
    supports_coalescing = False

    def __init__(self, member: Member, store: Any, name: str) -> None:
        dist.ProcessGroup.__init__(self, member.rank, member.size)  # type: ignore[call-arg]
        self.member = member
        self._store = store
        self._name = name
        self._description = ""
        _adapt_pytorch()

    def _noted(self, work: dist.Work, outputs: Sequence[Tensor]) -> dist.Work:
        if _allow_inflight_collective_as_graph_input():
            work = RegisteredWork(work, outputs)
        return super()._noted(work, outputs)

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def get_group_store(self) -> Any:
        return self._store

    def getGroupName(self) -> str:  # noqa: N802 (c10d's name)
        return self._name

    def setGroupName(self, name: str) -> None:  # noqa: N802
        self._name = name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._description

    def setGroupDesc(self, description: str) -> None:  # noqa: N802
        self._description = description

    def monitored_barrier(self, opts: Any = None, wait_all_ranks: bool = False) -> None:
        super().monitored_barrier(_options(opts), wait_all_ranks)

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Result:  # type: ignore[override]
        return self.end_coalescing()

    def eager_connect_single_device(self, device: torch.device) -> None:
        self.bound_device_id = device
        super().eager_connect_single_device(device)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: datetime.timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "ProcessGroup | None":
        name = group_name or f"{self._name}:split:{ranks}"
        store = PrefixStore(f"{name}/", self._store)
        member = self._member_of_split(store, ranks, timeout or self.member.timeout)
        if member is None:
            return None
        group = ProcessGroup(member, store, name)
        group.setGroupDesc(group_desc or f"{self._description}:split")
        return group


def _all_gather_into_tensor_out(input: Tensor, size: int, name: Any, *, out: Tensor) -> Tensor:
    group: Any = name if isinstance(name, dist.ProcessGroup) else _resolve_process_group(name)
    _register_work(out, group._allgather_base(out, input.contiguous()))
    return out


def _let_dynamo_see_subclasses(variables: ModuleType) -> None:
    if variable := getattr(variables, "ProcessGroupVariable", None):
        original = variable.is_process_group
        variable.is_process_group = staticmethod(
            lambda value: isinstance(value, ProcessGroup) or original(value)
        )


@functools.cache
def _adapt_pytorch() -> torch.library.Library:
    """Some parts of these releases overlook a subclass. It gives what has to be kept alive."""
    when_imported("torch._dynamo.variables.distributed", _let_dynamo_see_subclasses)

    # batch_isend_irecv begins with this check, and then hands the messages over one by one.
    check_batch = distributed_c10d._check_p2p_op_list

    def announce_batch(messages: Any) -> None:
        check_batch(messages)
        group = messages[0].group if messages else None
        if isinstance(group, ProcessGroup) and group._coalesced is None:
            group.member.gpu_messages.expect_batch(sum(one.tensor.is_cuda for one in messages))

    distributed_c10d._check_p2p_op_list = announce_batch  # type: ignore[assignment]

    # This knows only PyTorch's own backends, and for others just warns.
    set_timeout = distributed_c10d._set_pg_timeout

    def set_any_timeout(timeout: datetime.timedelta, group: Any = None) -> None:
        chosen = group or distributed_c10d._get_default_group()
        if isinstance(chosen, ProcessGroup):
            chosen.set_timeout(timeout)
        else:
            set_timeout(timeout, group)

    distributed_c10d._set_pg_timeout = set_any_timeout

    # The flight recorder of 2.15 cannot attach itself to a group that has no Backend.
    getattr(distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add(NAME)

    # Inductor emits this operator, whose own kernel calls a method that Python cannot override.
    library = torch.library.Library("_c10d_functional", "IMPL")
    for key in ["CPU", "CUDA"]:
        library.impl("all_gather_into_tensor_out", _all_gather_into_tensor_out, key)
    return library
