"""The backend as a whole ProcessGroup, for PyTorch before 2.16.

Up to 2.13 a Backend cannot be written in Python, and up to 2.15 its works never show as completed.
This class supplies what a ProcessGroup would ask its backend for, and the calls' short forms.
"""

import datetime
import functools
from collections.abc import Sequence
from types import ModuleType, SimpleNamespace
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
from torch.distributed import distributed_c10d

from userbuffers._c10d import NAME
from userbuffers._c10d.member import Member
from userbuffers._c10d.methods import Methods, Result
from userbuffers._c10d.short_forms import as_given, listed, nested, options_of, with_short_forms
from userbuffers._c10d.work import RegisteredWork
from userbuffers._import_hook import when_imported


class ProcessGroup(Methods, dist.ProcessGroup):  # type: ignore[misc]
    allreduce = with_short_forms(Methods.allreduce, listed)
    allreduce_coalesced = with_short_forms(Methods.allreduce_coalesced, as_given)
    reduce = with_short_forms(Methods.reduce, listed)
    broadcast = with_short_forms(Methods.broadcast, listed)
    allgather = with_short_forms(Methods.allgather, nested, listed)
    allgather_coalesced = with_short_forms(Methods.allgather_coalesced, as_given, as_given)
    gather = with_short_forms(Methods.gather, nested, listed)
    scatter = with_short_forms(Methods.scatter, listed, nested)
    reduce_scatter = with_short_forms(Methods.reduce_scatter, listed, nested)
    alltoall = with_short_forms(Methods.alltoall, as_given, as_given)
    barrier = with_short_forms(Methods.barrier)

    # PyTorch 2.13 renamed these.
    all_gather_single = _allgather_base = with_short_forms(
        Methods.all_gather_single, as_given, as_given
    )
    all_gather_single_coalesced = allgather_into_tensor_coalesced = with_short_forms(
        Methods.all_gather_single_coalesced, as_given, as_given
    )
    reduce_scatter_single = _reduce_scatter_base = with_short_forms(
        Methods.reduce_scatter_single, as_given, as_given
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = with_short_forms(
        Methods.reduce_scatter_single_coalesced, as_given, as_given
    )
    all_to_all_single = alltoall_base = with_short_forms(
        Methods.all_to_all_single, as_given, as_given, as_given, as_given
    )

    gather_single = gather_into_tensor = with_short_forms(Methods.gather_single, as_given, as_given)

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
    def options(self) -> Any:
        """`split_group` copies them, which PyTorch's own class does not allow."""
        return SimpleNamespace(backend=NAME, _timeout=self.member.timeout)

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

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        super().monitored_barrier(options_of(timeout), wait_all_ranks)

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

    # `_set_pg_timeout` knows only PyTorch's own backends, and for others just warns.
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
