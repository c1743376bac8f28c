"""Starts and finds managers."""

import atexit
import datetime
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from userbuffers import _names, _native
from userbuffers._bootstrap import Bootstrap
from userbuffers._bootstrap_choice import bootstrap_over
from userbuffers._error import Error, ErrorCode
from userbuffers._manager import UserBuffersManager
from userbuffers._streams import extend_record_stream
from userbuffers._waiting import spell_duration

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm
    from torch.distributed import ProcessGroup


def initialize(
    group: "ProcessGroup | Intracomm | None" = None,
    *,
    name: str | None = None,
    device: torch.device | str | int | None = None,
    heap_size: int | str | None = None,
    timeout: float | datetime.timedelta | str | None = None,
    algorithm: str | None = None,
    max_blocks: int | None = None,
    mapping: str | None = None,
    network: str | None = None,
    node_id: str | None = None,
    log: str | None = None,
    tuning_table: str | os.PathLike[str] | None = None,
    on_error: Callable[[Error], object] | None = None,
) -> UserBuffersManager:
    """Makes a manager over the ranks of `group`. Collective.

    `group` is a torch.distributed group, by default the world, or an mpi4py communicator. Operators
    take `name` as `group_name`. With none, this is the process-wide manager.

    `device` is a PyTorch device, an ordinal, a UUID, "current" or "local-rank". "cpu" gives the
    host backend. `timeout` is in seconds. These and the other options come from their USERBUFFERS_
    variables when they are left out, and strings are spelt as there.

    `on_error` is called on another thread, soon after a collective of this manager or of its
    sub-groups has failed, and once for each failure. It is for programs that only replay graphs.
    """
    options = _prepare(
        name,
        on_error,
        device,
        timeout,
        tuning_table,
        heap_size=heap_size,
        algorithm=algorithm,
        max_blocks=max_blocks,
        mapping=mapping,
        network=network,
        node_id=node_id,
        log=log,
    )
    bootstrap = bootstrap_over(group, f"{name!r} {options.get('timeout')}")
    return start(name, bootstrap, options, on_error)


def initialize_newcomer(
    blueprint: bytes,
    *,
    name: str | None = None,
    on_error: Callable[[Error], object] | None = None,
    **options: Any,
) -> UserBuffersManager:
    """Makes a manager that is to replace the lost rank that gave `blueprint`. Local.

    It is alone until it calls `recover` with the survivors. Meanwhile it reserves, registers and
    makes sub-groups as the lost rank did, but by itself. Its operators wait for no peer, and their
    outputs mean nothing. The graphs that it captures are right once it has joined.

    Pass the options that the lost rank passed to `initialize`.
    """
    if not isinstance(blueprint, bytes):
        raise Error(
            f"blueprint has the type {type(blueprint).__name__}, but must be bytes",
            ErrorCode.INVALID_ARGUMENT,
        )
    spelt = _prepare(name, on_error, **options)
    return _publish(UserBuffersManager(name, blueprint, spelt, on_error))


def _prepare(
    name: str | None,
    on_error: object,
    device: torch.device | str | int | None = None,
    timeout: float | datetime.timedelta | str | None = None,
    tuning_table: str | os.PathLike[str] | None = None,
    **others: object,
) -> dict[str, str]:
    """Checks the arguments for a new manager, and spells its options for the native code."""
    _names.check_is_free(name)
    if on_error is not None and not callable(on_error):
        raise Error(f"on_error is {on_error!r}, but must be callable", ErrorCode.INVALID_ARGUMENT)
    if isinstance(device, str) and re.fullmatch(r"(cpu|cuda)(:\d+)?", device):
        device = torch.device(device)
    given = {
        **_placement(device),
        "timeout": spell_duration(timeout),
        "tuning_table": None if tuning_table is None else os.fspath(tuning_table),
        **others,
    }
    _native.plug_standard_descriptors()
    return {option: str(value) for option, value in given.items() if value is not None}


def start(
    name: str | None,
    bootstrap: Bootstrap,
    options: dict[str, str],
    on_error: Callable[[Error], object] | None,
) -> UserBuffersManager:
    """Makes a manager under a name that is free, and takes over `bootstrap`. Collective."""
    try:
        manager = UserBuffersManager(name, bootstrap, options, on_error)
    except BaseException:
        bootstrap.close()
        raise
    return _publish(manager)


def _publish(manager: UserBuffersManager) -> UserBuffersManager:
    """Makes PyTorch ready for a new manager, and enters the manager under its name."""
    if manager.device.type == "cuda":
        try:
            torch.cuda.init()
        except (AssertionError, RuntimeError) as error:
            manager._close()
            raise Error(
                f"the manager would be on {manager.device}, which this PyTorch cannot use; pass "
                f"device='cpu' for the host backend ({error})",
                ErrorCode.UNSUPPORTED,
            ) from error
        extend_record_stream()
    _names.groups[manager.name] = manager
    return manager


def get_instance(name: str | None = None) -> UserBuffersManager:
    """The manager of that name, or the process-wide one."""
    group = _names.get_group(name)
    if not isinstance(group, UserBuffersManager):
        raise Error(
            f"{name!r} is the name of a sub-group; call userbuffers.get_group for it",
            ErrorCode.INVALID_ARGUMENT,
        )
    return group


def _managers() -> list[UserBuffersManager]:
    return [one for one in list(_names.groups.values()) if isinstance(one, UserBuffersManager)]


@atexit.register
def _report_fatal_failures() -> None:
    for manager in _managers():
        manager._end_the_worker_if_failed()


def is_in_a_heap(address: int) -> bool:
    own = [manager for manager in _managers() if manager._process == os.getpid()]
    return any(manager._handle.find(address) for manager in own)


def _placement(device: torch.device | str | int | None) -> dict[str, object]:
    if isinstance(device, int):
        return {"backend": "cuda", "device": device}
    if not isinstance(device, torch.device) or device.type not in ("cpu", "cuda"):
        return {"device": device}
    if device.type == "cpu":
        return {"backend": "host"}
    return {"backend": "cuda", "device": "current" if device.index is None else device.index}
