"""Starts the plug-in on all ranks of an engine's group, or on none."""

import importlib
import itertools
import logging
import os
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from userbuffers_plugin._agreement import agree

if TYPE_CHECKING:
    from userbuffers import UserBuffersManager
    from userbuffers_plugin._carrier import Carrier

_UNLESS_SET = {
    # A rank may load or compile for 20 minutes while its peers wait in a call. The death of a rank
    # is noticed without the time-out.
    "timeout": "60min",
    # Across nodes the engine's NCCL can use RDMA from GPU memory.
    "network": "off",
}
_numbers = itertools.count()


def warn_of_declining(logger: logging.Logger, objection: str, scope: str = "") -> None:
    logger.warning(
        "userbuffers is not in use%s, and the engine runs without it: %s", scope, objection
    )


def start(
    group: dist.ProcessGroup,
    device: torch.device,
    logger: logging.Logger,
    objection: str | None,
    scope: str = "",
) -> "Carrier | None":
    """Collective. If any rank has an objection or cannot start, one rank warns and all get None.

    The carrier takes all of its memory here, so call this before the engine sizes its KV cache.
    `scope` tells a further group's lines in the log from those of tensor parallelism, as in
    " for experts".
    """
    manager = None
    verdict = agree(group, objection or _why_library_cannot_run(device))
    if verdict.objection is None:
        manager, failure = _initialize(group, device)
        verdict = agree(group, failure)
    if verdict.objection is not None:
        if manager is not None:
            importlib.import_module("userbuffers").finalize(manager.name)
        if verdict.speaker == group.rank():
            warn_of_declining(logger, verdict.objection, scope)
        return None

    from userbuffers_plugin._carrier import Carrier

    assert manager is not None
    return Carrier(manager, logger, scope)


def _why_library_cannot_run(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        return f"the device {device} is neither a CPU nor an NVIDIA GPU"
    try:
        importlib.import_module("userbuffers")
    except (ImportError, OSError) as error:
        return f"userbuffers cannot be imported: {error}"
    return None


def _initialize(
    group: dist.ProcessGroup, device: torch.device
) -> "tuple[UserBuffersManager | None, str | None]":
    """A manager, or the reason why this machine cannot have one. A bad setting raises."""
    import userbuffers
    from userbuffers._watcher import end_the_worker

    options: dict[str, Any] = {
        option: value
        for option, value in _UNLESS_SET.items()
        if not os.environ.get(f"USERBUFFERS_{option.upper()}", "").strip()
    }
    try:
        # Every tensor is the engine's own, so there is no use for a heap.
        manager = userbuffers.initialize(
            group,
            name=f"plugin:{next(_numbers)}",
            device=device,
            heap_size=0,
            on_error=end_the_worker,
            **options,
        )
    except userbuffers.Error as error:
        if error.code == userbuffers.ErrorCode.INVALID_ARGUMENT:
            raise
        return None, str(error)
    return manager, None
