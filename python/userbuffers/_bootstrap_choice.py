"""Picks the bootstrap for what the caller gives."""

import sys

import torch.distributed as dist

from userbuffers._bootstrap import Bootstrap
from userbuffers._error import Error, ErrorCode
from userbuffers._mpi_bootstrap import MpiBootstrap
from userbuffers._torch_bootstrap import StoreBootstrap, bootstrap_over_group


def bootstrap_over(group: object, request: str) -> Bootstrap:
    if group is None:
        if not (dist.is_available() and dist.is_initialized()):
            raise Error(
                "group is None, and torch.distributed has no default group; call "
                "init_process_group first, or pass a group or an mpi4py communicator",
                ErrorCode.INVALID_STATE,
            )
        group = dist.group.WORLD
    if dist.is_available() and isinstance(group, dist.ProcessGroup):
        return bootstrap_over_group(group, request)
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and isinstance(group, mpi.Intracomm) and group != mpi.COMM_NULL:
        return MpiBootstrap(mpi, group)
    raise Error(
        f"group is {group!r}, but must be a torch.distributed group or an mpi4py "
        "intracommunicator, of which this process is a member",
        ErrorCode.INVALID_ARGUMENT,
    )


def bootstrap_for_recovery(given: object, rank: int, world_size: int) -> Bootstrap:
    """A manager knows its rank, so a bare store is enough. Unlike a group, it outlives a rank."""
    if dist.is_available() and isinstance(given, dist.Store):  # type: ignore[attr-defined]
        return StoreBootstrap(given, rank, world_size, "recovery")
    return bootstrap_over(given, "recovery")
