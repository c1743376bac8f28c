"""The torch.distributed backend "userbuffers".

A call comes in through `methods`, is checked and planned in `collectives`, and runs in a queue:
`host_queue` or `gpu_queue`. Sends and receives go to `mailbox` or `gpu_messages` instead. `member`
holds these for one process group, and `heaps` finds that group a manager.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist

from userbuffers._error import Error, ErrorCode
from userbuffers._group import Group

NAME = "userbuffers"

_TAKES_PYTHON_BACKENDS = torch.__version__ >= "2.16.0a0"


class _Plugins(dict[str, Any]):
    """While `keys` lists any plug-in, older releases leave a group such as "cpu:gloo" without a
    default backend. Importing this package must not do that to a program."""

    def keys(self) -> Any:
        return [name for name in self if name != NAME.upper()]


@functools.cache
def _keep_nccl_from_splitting(ours: type) -> None:
    """Up to 2.14, a new NCCL group takes the world's backend for its parent, whatever that is."""
    c10d: Any = dist.distributed_c10d
    original = c10d._get_split_source

    def source_of_split(*arguments: Any) -> Any:
        source = original(*arguments)
        return None if isinstance(source, ours) else source

    c10d._get_split_source = source_of_split


def _create(group: Any, options: Any) -> Any:
    """It imports the rest, which a PyTorch without torch.distributed could not."""
    from userbuffers._c10d.member import Member
    from userbuffers._c10d.methods import Methods

    _keep_nccl_from_splitting(Methods)
    ranks = list(group.global_ranks_in_group)
    member = Member(
        group.store, group.group_rank, group.group_size, group.timeout, ranks, is_world=not ranks
    )
    if _TAKES_PYTHON_BACKENDS:
        from userbuffers._c10d.backend import Backend

        return Backend(member)
    from userbuffers._c10d.process_group import ProcessGroup

    return ProcessGroup(member, group.store, group.group_id)


def register() -> None:
    if not dist.is_available():
        return
    if not _TAKES_PYTHON_BACKENDS:
        dist.Backend._plugins = _Plugins(dist.Backend._plugins.items())
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def group_of(
    process_group: "dist.ProcessGroup | None" = None, device: torch.device | str | None = None
) -> Group:
    """The group that operators can run over, for a process group of the backend "userbuffers".

    Every member makes the first call. `process_group` defaults to the world, and `device` to the
    current GPU if the program uses one, and otherwise to the CPU. The result lasts as long as the
    process group, so do not finalize it.
    """
    from userbuffers._c10d.methods import Methods

    process_group = process_group or dist.distributed_c10d._get_default_group()
    kinds = process_group._device_types if isinstance(process_group, dist.ProcessGroup) else []
    for kind in kinds:
        backend: Any = process_group._get_backend(kind)
        if isinstance(backend, Methods):
            return backend.member.group_for_operators(torch.device(device) if device else None)
    raise Error(
        f"process_group is {process_group!r}, but must have the backend '{NAME}' and this rank",
        ErrorCode.INVALID_ARGUMENT,
    )
