"""Sends and receives that are opened now, and waited for later."""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from userbuffers._error import Error, ErrorCode
from userbuffers._import_hook import when_imported

if TYPE_CHECKING:
    from userbuffers._group import Group

_Result = TypeVar("_Result")

NOT_COMPILED = (
    "userbuffers cannot compile isend, irecv or wait, because a compiled graph may move or reuse a "
    "buffer while its request is open; allow a graph break, or use the operator send_recv"
)


def _abort_for_dropping(group: "Group", recoveries: int) -> None:
    if group.manager._is_recovering or group.manager._recoveries != recoveries:
        return  # A recovery ends the request.
    with contextlib.suppress(Error):  # The group has ended, or this is a forked child.
        group.abort("it dropped a request that it had not waited for")


class Request:
    """A send or receive that `isend` or `irecv` has opened. It keeps its tensor alive.

    Leave that tensor alone until `wait`. Every request needs a wait of its own, which releases the
    tensor. Dropping a request that is still open aborts its group.
    """

    __module__ = "userbuffers"

    def __init__(self, group: "Group", ticket: int, buffer: Tensor, is_receive: bool) -> None:
        self._group = group
        self._ticket = ticket
        # The alias holds the memory even if the caller gives its own tensor another storage.
        self._buffer: Tensor | None = buffer.detach()
        self._is_receive = is_receive
        self._recoveries = group.manager._recoveries
        self._abandon = weakref.finalize(self, _abort_for_dropping, group, self._recoveries)
        self._abandon.atexit = False

    @property
    def is_open(self) -> bool:
        """False once it has been waited for, or a recovery has ended it."""
        return self._buffer is not None and not self._is_lost

    @property
    def _is_lost(self) -> bool:
        return self._buffer is not None and self._group.manager._recoveries != self._recoveries

    def wait(self) -> None:
        """The same as its group's `wait([request])`."""
        self._group.wait([self])

    def __repr__(self) -> str:
        kind = "receive" if self._is_receive else "send"
        return f"<Request for a {kind}, {'open' if self.is_open else 'ended'}>"

    def _end(self) -> None:
        """Its wait has been enqueued on the current stream."""
        buffer, self._buffer = self._buffer, None
        self._abandon.detach()
        if buffer is None:
            return
        if buffer.is_cuda:  # The stream that allocated it may be ahead of the one that waits.
            buffer.record_stream(torch.cuda.current_stream(buffer.device))
        if self._is_receive:  # Autograd may have saved it since it was opened.
            torch.autograd.graph.increment_version(buffer)


def open_send(group: "Group", input: Tensor, peer: int, tag: int) -> Request:
    group._handle.check_usable()
    ticket, copies = torch.ops.userbuffers._isend(input, peer, tag=tag, group_name=group.name)
    return Request(group, ticket, copies[0] if copies else input, is_receive=False)


def open_receive(group: "Group", output: Tensor, peer: int, tag: int) -> Request:
    group._handle.check_usable()
    ticket = torch.ops.userbuffers._irecv(output, peer, tag=tag, group_name=group.name)
    return Request(group, ticket, output, is_receive=True)


def wait(group: "Group", requests: Iterable[Request]) -> None:
    requests = list(requests)
    for index, request in enumerate(requests):
        if not isinstance(request, Request) or request._group is not group:
            raise Error(
                f"requests[{index}] is {request!r}, but must be a request of this group",
                ErrorCode.INVALID_ARGUMENT,
            )
        if request._is_lost:  # To skip it would pass its buffer off as received.
            raise Error(
                f"requests[{index}] is from before a recovery, which has ended it",
                ErrorCode.INVALID_STATE,
            )
    by_ticket = {request._ticket: request for request in requests if request.is_open}
    if by_ticket:
        group._handle.wait(list(by_ticket))
    for request in by_ticket.values():
        request._end()


def uncompiled(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Calls the function. In compiled code, that is a graph break."""
    return function(*arguments)


def _hide_from_the_compiler(dynamo: Any) -> None:
    globals()["uncompiled"] = dynamo.disable(uncompiled, reason=NOT_COMPILED)


def register() -> None:
    when_imported("torch._dynamo", _hide_from_the_compiler)
