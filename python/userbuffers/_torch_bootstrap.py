"""Set-up over the key-value store of a torch.distributed group.

It posts no collective on the group, so it needs no GPU, and a time-out leaves the group as it was.
"""

import contextlib
import functools
import hashlib
import importlib
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from userbuffers._bootstrap import Bootstrap, LateError, LostError, finish
from userbuffers._error import Error
from userbuffers._waiting import wait_until

if dist.is_available():
    # Its default arguments hold for ever whichever default group exists as it is imported, and
    # torch.compile imports it. Ahead of that group it holds none, so gloo's threads can end.
    importlib.import_module("torch.distributed.nn")

# For each group, this rank's start-ups that have failed since it last met all ranks.
_failures: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()


def _digest(thing: object) -> str:
    return hashlib.sha256(repr(thing).encode()).hexdigest()[:32]


class _ImpatientStore:
    """A store's calls block for as long as its host is stuck. Here each runs on a thread of its
    own, so that the time-out and Ctrl-C can end the wait."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self.seconds = 0.0

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, getattr(self._store, method))

    def _call(self, method: Callable[..., Any], *arguments: object) -> Any:
        answer: Future[Any] = Future()

        def run() -> None:
            try:
                answer.set_result(method(*arguments))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=run, name="userbuffers store", daemon=True).start()
        # Even a tiny time-out should end with the name of the late rank.
        if not wait_until(lambda: bool(wait([answer], 0.01).done), max(self.seconds, 1)):
            raise TimeoutError(f"the group's store did not answer within {self.seconds:g} s")
        return answer.result()


class _Handshake(NamedTuple):
    """What a rank leaves in the store while it waits for the others to start a manager."""

    token: str = ""
    """Random, and new for each start-up."""
    failures: str = ""
    request: str = ""
    tokens_seen: str = ""
    """A digest of all ranks' tokens, as this rank last read them."""


class StoreBootstrap(Bootstrap):
    """`members` tells the group from others that share its store, as the parts of a split may.

    `request` is any text that describes the manager that this rank asks for.
    """

    def __init__(
        self, store: Any, rank: int, world_size: int, members: object, request: str = ""
    ) -> None:
        super().__init__(rank, world_size)
        self._store = _ImpatientStore(store)
        self._lobby = f"userbuffers/{_digest(members)}"
        self._request = _digest(request)
        self._channel: str | None = None
        self._step = 0
        self.check_peers: Callable[[], None] = lambda: None
        """It may raise to end a wait for a rank that will never come."""

    def _keys(self, prefix: str) -> list[str]:
        return [f"{prefix}/{rank}" for rank in range(self.world_size)]

    def _read_handshakes(self) -> list[_Handshake]:
        keys = self._keys(self._lobby)
        if self._store.check(keys):
            values = self._store.multi_get(keys)
        else:
            values = [self._store.get(key) if self._store.check([key]) else b"" for key in keys]
        return [_Handshake(*value.decode().split(",")) for value in values]

    def _meet(self, seconds: float, failures: int = 0) -> str:
        """Waits for all ranks, and gives a prefix for keys that no other start-up has used.

        The store may hold handshakes of an earlier manager, or of a job that was restarted. A rank
        proves that it is here now by having seen this rank's new token.
        """
        own_key = self._keys(self._lobby)[self.rank]
        mine = _Handshake(os.urandom(16).hex(), str(failures), self._request)
        late: list[int] = []

        def have_all_met() -> bool:
            nonlocal mine
            handshakes = self._read_handshakes()
            if handshakes[self.rank].token != mine.token:  # As a replaced rank that wakes may do.
                text = f"another process has come to the store as rank {self.rank}"
                raise LostError(text, self.rank)
            tokens_seen = _digest([handshake.token for handshake in handshakes])
            if tokens_seen != mine.tokens_seen:
                mine = mine._replace(tokens_seen=tokens_seen)
                self._store.set(own_key, ",".join(mine))
            others = [(rank, one) for rank, one in enumerate(handshakes) if rank != self.rank]
            late[:] = [rank for rank, one in others if one.tokens_seen != tokens_seen]
            # A rank that has given up on this start-up may be waiting in its next. That one is
            # another manager, unless it asks for the same as this rank does.
            if any(one.failures != mine.failures for _, one in others):
                late.extend(rank for rank, one in others if one.request != mine.request)
            return not late

        self._store.set(own_key, ",".join(mine))
        if not self._wait_until(have_all_met, seconds):
            raise LateError(seconds, sorted(set(late)))
        return f"userbuffers/{mine.tokens_seen}"

    def _wait_until(self, have_all_come: Callable[[], bool], seconds: float) -> bool:
        def is_done() -> bool:
            try:
                self.check_peers()
            except Error:
                if not have_all_come():  # A rank may leave once it has had its part in this.
                    raise
            return have_all_come()

        return wait_until(is_done, seconds)

    def all_gather(self, mine: bytes, seconds: float) -> bytes:
        self._store.seconds = seconds
        if self._channel is None:
            self._channel = self._meet(seconds)
        self._step += 1
        keys = self._keys(f"{self._channel}/{self._step}")
        self._store.set(keys[self.rank], mine)
        if not self._wait_until(lambda: self._store.check(keys), seconds):
            late = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
            raise LateError(seconds, late)
        everyones = b"".join(self._store.multi_get(keys))
        if self._step > 1:  # Every rank has read the last step's keys by now.
            self._store.delete_key(f"{self._channel}/{self._step - 1}/{self.rank}")
        return everyones


class _GroupStoreBootstrap(StoreBootstrap):
    """Over the store of a group that exists already, and outlives a start-up that fails."""

    def __init__(self, group: "dist.ProcessGroup", request: str) -> None:
        members = None
        with contextlib.suppress(KeyError, ValueError):  # Engines make groups that are not listed.
            members = dist.get_process_group_ranks(group)
        super().__init__(group.get_group_store(), group.rank(), group.size(), members, request)
        self._group: Any = weakref.ref(group)
        self._instead: GroupBootstrap | None = None

    def _meet(self, seconds: float, failures: int = 0) -> str:
        group = self._group()
        failures += _failures.get(group, 0)
        _failures[group] = failures + 1
        channel = super()._meet(seconds, failures)
        _failures[group] = 0
        return channel

    def _has_a_live_store(self, group: Any) -> bool:
        """Its host may have ended. A group that can gather on the CPU does without it."""
        try:
            self._store.check(["userbuffers"])
        except (AttributeError, RuntimeError) as error:
            if isinstance(error, dist.DistError) and torch.device("cpu") not in group._device_types:
                raise
            return False
        return True

    def all_gather(self, mine: bytes, seconds: float) -> bytes:
        self._store.seconds = seconds
        group = self._group()
        if not (self._channel or self._instead or self._has_a_live_store(group)):
            self._instead = GroupBootstrap(group)
        if self._instead:
            return self._instead.all_gather(mine, seconds)
        return super().all_gather(mine, seconds)


class GroupBootstrap(Bootstrap):
    """For a group that has no store, as with PyTorch's MPI backend. It gathers on the CPU."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        super().__init__(group.rank(), group.size())
        self._group = group

    def all_gather(self, mine: bytes, seconds: float) -> bytes:
        own = torch.frombuffer(bytearray(mine), dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in range(self.world_size)]
        work = self._group.allgather([parts], [own])
        if not finish(work.is_completed, seconds, (self._group, parts, own)):
            raise LateError(seconds)
        work.wait()
        return bytes(torch.cat(parts).tolist())


def bootstrap_over_group(group: "dist.ProcessGroup", request: str) -> Bootstrap:
    try:
        return _GroupStoreBootstrap(group, request)
    except (AttributeError, RuntimeError):
        return GroupBootstrap(group)
