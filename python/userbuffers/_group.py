"""A group of ranks that operators run over: all ranks of a manager, or a sub-group of them."""

import datetime
import operator
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from userbuffers import _names, _native, _requests
from userbuffers._error import Error, ErrorCode
from userbuffers._requests import Request
from userbuffers._streams import wait_for
from userbuffers._sub_groups import as_int32, prepare_sub_group, refusing_together
from userbuffers._waiting import spell_duration

if TYPE_CHECKING:
    from userbuffers._manager import UserBuffersManager


def _text_of(reason: object) -> str:
    try:
        text = str(reason)
    except Exception:  # The peers must hear of the abort all the same.
        return type(reason).__name__
    if isinstance(reason, BaseException):
        return f"{type(reason).__name__}: {text}" if text else type(reason).__name__
    return text


class Group:
    """The ranks that an operator runs over when it is given this `name` as `group_name`.

    A manager is the group of all its ranks, and `split` and `manager.sub_group` make sub-groups.
    A group's methods and operators number the ranks within that group.
    """

    __module__ = "userbuffers"

    _manager: "UserBuffersManager"

    def __init__(self, name: str | None, handle: _native.Handle) -> None:
        self._name = name
        self._handle = handle
        self._process = os.getpid()
        self._rank, self._world_ranks = handle.rank(), tuple(handle.world_ranks())
        self._world_size = len(self._world_ranks)
        ordinal = handle.device()
        self._device = torch.device("cpu") if ordinal < 0 else torch.device("cuda", ordinal)

    @property
    def name(self) -> str | None:
        """What operators take as `group_name`. The process-wide manager has None."""
        return self._name

    @property
    def manager(self) -> "UserBuffersManager":
        """The manager whose heap it uses."""
        return self._manager

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._world_size

    @property
    def world_ranks(self) -> tuple[int, ...]:
        """The manager's number for each rank of this group."""
        return self._world_ranks

    @property
    def device(self) -> torch.device:
        """Where the tensors of its operators must be."""
        return self._device

    def split(
        self,
        color: int | None,
        key: int = 0,
        *,
        name: str,
        timeout: float | datetime.timedelta | str | None = None,
        algorithm: str | None = None,
        max_blocks: int | None = None,
    ) -> "Group | None":
        """Makes a sub-group of the ranks that pass the same `color`. Collective.

        They are ordered by `key`, and then by their rank here. A rank whose color is None or
        negative gets None. Options that are left out come from the manager. The sub-group lasts
        until `userbuffers.finalize(name)`, or until its manager ends. One rank's bad argument
        raises on every rank.
        """
        self._handle.check_usable()
        with refusing_together(self):
            options = prepare_sub_group(name, timeout, algorithm, max_blocks)
            color, key = as_int32("color", -1 if color is None else color), as_int32("key", key)
        with self.manager._setting_up():
            handle = self._handle.split(name, color, key, options)
        return None if handle is None else self._adopt(name, handle)

    def isend(self, input: Tensor, peer: int, *, tag: int = 0) -> Request:
        """Opens a send to `peer`, and waits for nothing. Only the two ranks take part.

        Open requests advance during this group's `wait`, `send`, `recv` and `send_recv`, and only
        then. A request that is opened in a capture must be waited for in that capture.
        """
        return _requests.uncompiled(_requests.open_send, self, input, peer, tag)

    def irecv(self, output: Tensor, peer: int, *, tag: int = 0) -> Request:
        """Opens a receive from `peer` into a contiguous tensor, as `isend` opens a send."""
        return _requests.uncompiled(_requests.open_receive, self, output, peer, tag)

    def wait(self, requests: Iterable[Request]) -> None:
        """What follows on the current stream starts once these requests of this group have ended.

        Other open requests advance meanwhile. Those that have been waited for are skipped.
        """
        _requests.uncompiled(_requests.wait, self, requests)

    def routing_size(self, experts: int, capacity: int, top_k: int) -> int:
        """The length of the int64 tensor that `dispatch_out` takes as `routing`."""
        return self._handle.routing_size(experts, capacity, top_k)

    def check(self) -> None:
        """Raises if a collective has failed. It does not wait."""
        self._handle.check()

    def synchronize(self) -> None:
        """Waits for the current stream, then does `check`. Ctrl-C aborts the group."""
        self._handle.check_usable()
        if self._device.type == "cuda":
            with torch.cuda.device(self._device):
                if torch.cuda.is_current_stream_capturing():
                    raise Error("a capture cannot be synchronized", ErrorCode.INVALID_STATE)
            try:
                wait_for(torch.cuda.current_stream(self._device))
            except BaseException as interruption:
                if isinstance(interruption, RuntimeError):
                    self.check()  # After a trap, CUDA's own error does not name the cause.
                self.abort(interruption)  # Or a kernel could go on waiting.
                raise
        self.check()

    def set_timeout(self, timeout: float | datetime.timedelta | str) -> None:
        """Changes this rank's time-out for collectives, also in graphs that are captured."""
        self._handle.set_timeout(str(spell_duration(timeout)))

    def abort(self, reason: object) -> None:
        """Fails the group on every rank, with `reason` in their errors. From any thread.

        `reason` is a text, an exception, or anything else that can be printed. The manager and its
        other sub-groups fail too.
        """
        self._handle.abort(_text_of(reason).encode(errors="replace"))

    def owned_rows(self, rows: int, rank: int | None = None) -> slice:
        """The rows of a sharded residual or the experts that a rank holds, by default this one."""
        if not (torch.compiler.is_compiling() or isinstance(rows, torch.SymInt)):
            rows = operator.index(rows)
        if rows < 0:
            raise Error(f"rows is {rows}, which is negative", ErrorCode.INVALID_ARGUMENT)
        rank, ranks = self._rank if rank is None else rank, self._world_size
        if not 0 <= rank < ranks:
            raise Error(
                f"rank is {rank}, but must be from 0 to {ranks - 1}", ErrorCode.INVALID_ARGUMENT
            )
        if not torch.compiler.is_compiling():
            self._handle.check_usable()
        # The rule of Communicator::owned_rows, without a branch that the compiler would guard on.
        first = rank * (rows // ranks) + torch.sym_min(rank, rows % ranks)
        return slice(first, first + (rows + ranks - 1 - rank) // ranks)

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} name={self._name!r}, rank {self._rank} of {self._world_size}, "
            f"on {self._device}>"
        )

    def _adopt(self, name: str, handle: _native.Handle) -> "Group":
        """Gives a new sub-group its name and its manager."""
        group = Group(name, handle)
        group._manager = self.manager
        _names.groups[name] = group
        return group

    def _close(self) -> None:
        self._handle.close()
