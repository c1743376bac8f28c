"""Puts process groups onto managers, so that as many groups as possible share one heap."""

import dataclasses
import itertools
import json
import logging
import os
from typing import Any

import torch

from userbuffers import _names, _registry
from userbuffers._bootstrap import Bootstrap, LateError, LostError
from userbuffers._c10d.errors import BackendError, as_backend_error
from userbuffers._c10d.mailbox import Mailbox
from userbuffers._error import Error, ErrorCode
from userbuffers._group import Group
from userbuffers._waiting import spell_duration

GRACE_SECONDS = 10.0
"""At the end, for the calls that a program has never waited for."""

_serials = itertools.count()


def _new_name() -> str:
    return f"torch.distributed {next(_serials)}"


def _options_for(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        return {"backend": "cuda", "device": str(device.index)}
    options = {"backend": "host", "mapping": "ipc"}
    if torch.cuda.device_count() > 0:  # The environment's settings are meant for the GPU then.
        options.update(heap_size="16M", tuning_table="none")
    return options


class Heap:
    """A manager that the backend has started. It lasts while a `Place` is on it."""

    def __init__(self, bootstrap: Bootstrap, device: torch.device, timeout: float) -> None:
        on_gpu = device.type == "cuda"
        self._owes_log_line = on_gpu
        self.manager = _registry.start(
            _new_name(),
            bootstrap,
            {**_options_for(device), "timeout": str(spell_duration(timeout))},
            self._log_failure if on_gpu else None,
        )
        self.places = 0
        self.next_number = 0
        self.is_communicator_taken = False
        self.mailbox: Mailbox | None = None
        if not on_gpu:
            everyone = range(self.manager.world_size)
            self.mailbox = Mailbox(self.manager.sub_group(everyone, name=_new_name()))

    def failure(self) -> Error | None:
        try:
            self.manager.check()
        except Error as error:
            return error
        return None

    def abort(self, reason: object) -> None:
        self._owes_log_line = False
        self.manager.abort(reason)

    def close(self) -> None:
        if error := self.failure():  # The watcher may not have seen it yet, and now never will.
            self._log_failure(error)
        if self.mailbox:
            self.mailbox.close(GRACE_SECONDS)
        _names.finalize(self.manager.name)

    def _log_failure(self, error: Error) -> None:
        """Only the next call can raise it, and a program may make none."""
        if self._owes_log_line:
            self._owes_log_line = False
            logging.getLogger("userbuffers").error("A collective on the GPU has failed: %s", error)


_heaps: dict[str, Heap] = {}  # By a token that is the same on all of a heap's ranks.
os.register_at_fork(after_in_child=_heaps.clear)


@dataclasses.dataclass
class Place:
    """A process group's hold on a heap."""

    token: str
    heap: Heap
    ranks: list[int]
    """The manager's number for each of the group's ranks."""
    number: int
    """It differs between any two places that have a rank in common."""
    may_take_communicator: bool
    groups: list[Group] = dataclasses.field(default_factory=list)

    def main_group(self, timeout: float) -> Group:
        """The manager's own communicator has the largest block budget. Collective."""
        if not self.may_take_communicator:
            return self.new_group(timeout)
        self.heap.is_communicator_taken = True
        self.heap.manager.set_timeout(timeout)
        return self.heap.manager

    def new_group(self, timeout: float, **options: Any) -> Group:
        """Collective. The options are those of `sub_group`."""
        try:
            group = self.heap.manager.sub_group(
                self.ranks, name=_new_name(), timeout=timeout, **options
            )
        except Error as error:
            raise as_backend_error(error) from None
        self.groups.append(group)
        return group

    def leave(self) -> None:
        for group in self.groups:
            _names.finalize(group.name)
        self.heap.places -= 1
        if self.heap.places == 0:
            _heaps.pop(self.token).close()


def exchange(bootstrap: Bootstrap, mine: Any, timeout: float) -> list[Any]:
    """Gives every rank's value."""
    try:
        lines = bootstrap.all_gather(json.dumps(mine).encode() + b"\n", timeout)
    except LateError as error:
        raise BackendError(str(error), ErrorCode.TIMEOUT, None, error.late_rank) from None
    except LostError as error:
        raise BackendError(str(error), ErrorCode.PEER_LOST, None, error.lost_rank) from None
    return [json.loads(line) for line in lines.splitlines()]


def find_place(bootstrap: Bootstrap, device: torch.device, timeout: float) -> Place:
    """On the oldest healthy heap that all members have, or else on a new one. Collective."""
    own = {
        token: [heap.manager.rank, heap.next_number, heap.is_communicator_taken]
        for token, heap in _heaps.items()
        if heap.manager.device == device and heap.failure() is None
    }
    new_tokens, offers = zip(*exchange(bootstrap, [os.urandom(8).hex(), own], timeout), strict=True)
    token = next((one for one in offers[0] if all(one in offer for offer in offers)), None)
    if token is None:
        token, rows = new_tokens[0], [[rank, 0, False] for rank in range(bootstrap.world_size)]
        try:
            _heaps[token] = Heap(bootstrap, device, timeout)
        except Error as error:
            raise as_backend_error(error) from error.__cause__
    else:
        rows = [offer[token] for offer in offers]
    heap = _heaps[token]
    ranks, numbers, taken = map(list, zip(*rows, strict=True))
    heap.places += 1
    heap.next_number = max(numbers) + 1
    is_everyone = ranks == list(range(heap.manager.world_size))
    return Place(token, heap, ranks, max(numbers), is_everyone and not any(taken))
