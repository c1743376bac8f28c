"""One rank's part in one process group: its places on heaps, its queues, and its end."""

import atexit
import datetime
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from userbuffers._c10d.collectives import Job
from userbuffers._c10d.errors import BackendError, refuse
from userbuffers._c10d.gpu_messages import GpuMessages
from userbuffers._c10d.gpu_queue import GpuQueue
from userbuffers._c10d.heaps import GRACE_SECONDS, Place, exchange, find_place
from userbuffers._c10d.host_queue import HostQueue
from userbuffers._c10d.message import Address
from userbuffers._error import ErrorCode
from userbuffers._group import Group
from userbuffers._torch_bootstrap import StoreBootstrap
from userbuffers._waiting import wait_until

_CPU = torch.device("cpu")
_YEAR = 365 * 24 * 3600.0

_members: list["Member"] = []
os.register_at_fork(after_in_child=_members.clear)


def _seconds_of(timeout: datetime.timedelta) -> float:
    """For c10d, 0 means no time-out."""
    seconds = timeout.total_seconds()
    return min(seconds, _YEAR) if seconds > 0 else _YEAR


def _gpu_in_use() -> torch.device | None:
    """The current GPU, if the program has begun to use it. Asking starts nothing."""
    if not torch.cuda.is_initialized():
        return None
    index = torch.cuda.current_device()
    has_context = torch._C._cuda_hasPrimaryContext(index)  # type: ignore[attr-defined]
    return torch.device("cuda", index) if has_context else None


class Member:
    """Making one is collective. `identity` tells the group from others that share its store."""

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        timeout: datetime.timedelta,
        identity: object,
        is_world: bool = False,
    ) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self._store, self._identity = store, identity
        self._bootstrap = StoreBootstrap(store, rank, size, identity)
        self._places: list[Place] = []
        self._has_ended = False
        self._gpu: GpuQueue | None = None
        self._refusals: list[str] = []  # Those that came before the first call on a GPU.
        self._for_operators: Group | None = None
        self.gpu_messages = GpuMessages(rank, self._connect)

        seconds = _seconds_of(timeout)
        place = self._take_place(self._bootstrap, _CPU)
        assert place.heap.mailbox is not None
        self._mailbox = place.heap.mailbox
        self._address = Address(place.number, place.ranks, seconds)
        try:
            self.host = HostQueue(place.main_group(seconds))
            self._bootstrap.check_peers = lambda: self._check_not_gone(*range(size))
            gpu = _gpu_in_use()
            if is_world and all(exchange(self._bootstrap, bool(gpu), seconds)) and gpu:
                self._take_place(self._bootstrap, gpu)
            self._outlast_readers()
        except BaseException:
            self._leave()
            raise
        _members.append(self)

    def hold_heap_on(self, device: torch.device) -> None:
        """Starts a manager there, unless there is one, for later groups to share. Collective."""
        self.check_is_open()
        self._take_place(self._bootstrap, device)
        self._outlast_readers()

    def queue_for(self, tensor: Tensor) -> HostQueue | GpuQueue:
        self.check_is_open()
        return self._gpu_queue(tensor.device) if tensor.is_cuda else self.host

    def group_for_operators(self, device: torch.device | None) -> Group:
        self.check_is_open()
        device = device or (self._gpu.group.device if self._gpu else _gpu_in_use()) or _CPU
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            return self._gpu_queue(torch.device("cuda", index)).group
        if self._for_operators is None:  # An operator must not cut into the host's queue.
            self._for_operators = self._places[0].new_group(_seconds_of(self.timeout))
        return self._for_operators

    def count_refusal(self, error: BaseException) -> None:
        """The peers may be making that call on either kind of device."""
        self.host.count_refusal(error)
        if self._gpu:
            self._gpu.count_refusal(error)
        else:
            self._refusals.append(str(error))

    def barrier(self, timeout: datetime.timedelta) -> Job:
        """A job for the host's queue. It also waits for what the GPU has been given until now."""
        self.check_is_open()
        gpu, group = self._gpu, self.host.group
        events: list[torch.Event] = []
        if device := gpu.group.device if gpu else _gpu_in_use():
            with torch.cuda.device(device):
                if torch.cuda.is_current_stream_capturing():
                    refuse("a barrier stops the thread, so it cannot be captured in a graph")
                events.append(torch.cuda.current_stream().record_event())
        if gpu:
            events.append(gpu.event_after_calls())
        gpu_queues = [queue for queue in (gpu, *self.gpu_messages.all_queues()) if queue]

        def job() -> None:
            for event in events:
                wait_until(event.query)
            for queue in gpu_queues:
                queue.check()
            if timeout < datetime.timedelta(0):  # The call has none of its own.
                torch.ops.userbuffers.barrier.default(group_name=group.name)
                return
            group.set_timeout(min(max(timeout.total_seconds(), 0.001), _YEAR))
            try:
                torch.ops.userbuffers.barrier.default(group_name=group.name)
            finally:
                group.set_timeout(_seconds_of(self.timeout))

        return job

    def send(self, tensor: Tensor, peer: int, tag: int) -> dist.Work:
        self._check_peer(peer)
        if tensor.is_cuda:
            return self.gpu_messages.post(tensor, peer, is_send=True)
        return self._mailbox.send(self._address, tensor, peer, tag)

    def receive(self, tensor: Tensor, peer: int, tag: int) -> dist.Work:
        self._check_peer(peer)
        if tensor.is_cuda:
            return self.gpu_messages.post(tensor, peer, is_send=False)
        return self._mailbox.receive(self._address, tensor, [peer], tag)

    def receive_from_any(self, tensor: Tensor, tag: int) -> dist.Work:
        self.check_is_open()
        if tensor.is_cuda:
            refuse("a receive on a GPU needs its source, as with NCCL", ErrorCode.UNSUPPORTED)
        others = [rank for rank in range(self.size) if rank != self.rank]
        return self._mailbox.receive(self._address, tensor, others or [self.rank], tag)

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self.check_is_open()
        self.timeout, self._address.timeout = timeout, _seconds_of(timeout)
        groups = [queue.group for queue in (self.host, self._gpu) if queue]
        for group in {*groups, *(group for place in self._places for group in place.groups)}:
            group.set_timeout(self._address.timeout)

    def has_failed(self) -> bool:
        return any(place.heap.failure() for place in self._places)

    def abort(self) -> None:
        self._abort_heaps("it aborted a process group")
        self.end()

    def end(self, seconds: float | None = None) -> None:
        """Local. The calls that have been made get that long to end."""
        if self not in _members:  # It has ended, or this is a forked child.
            return
        self._has_ended = True
        _members.remove(self)
        for queue in (self.host, self._gpu, *self.gpu_messages.all_queues()):
            if queue and not queue.stop(seconds):
                self._abort_heaps("it ended with a call that it had not waited for")
                queue.stop()
        self._mailbox.cancel_receives(self._address)
        self._leave()

    def check_is_open(self) -> None:
        if self._has_ended:
            refuse("this process group has been destroyed or aborted", ErrorCode.INVALID_STATE)

    def _check_peer(self, peer: int) -> None:
        self.check_is_open()
        if not 0 <= peer < self.size:
            refuse(f"the peer is {peer}, but must be from 0 to {self.size - 1}")

    def _check_not_gone(self, *ranks: int) -> None:
        """While this rank waits for them in the store, which cannot tell that one has died."""
        for rank in ranks:
            if self._mailbox.has_left(world_rank := self._address.ranks[rank]):
                text = f"rank {rank} has died or left"
                raise BackendError(text, ErrorCode.PEER_LOST, world_rank, rank)

    def _outlast_readers(self) -> None:
        """This rank may host the store, and end before its peers have read their last keys."""
        self.host.run(lambda: torch.ops.userbuffers.barrier(group_name=self.host.group.name))

    def _take_place(self, bootstrap: StoreBootstrap, device: torch.device) -> Place:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            refuse(
                "the first call of a group or a pair on a GPU connects its ranks, so make it "
                "before the capture",
                ErrorCode.INVALID_STATE,
            )
        self._places.append(find_place(bootstrap, device, _seconds_of(self.timeout)))
        return self._places[-1]

    def _gpu_queue(self, device: torch.device) -> GpuQueue:
        """Only a group that is used on a GPU takes scratch memory and a block budget there."""
        if self._gpu is None:
            place = self._take_place(self._bootstrap, device)
            self._gpu = GpuQueue(place.main_group(_seconds_of(self.timeout)))
            for reason in self._refusals:
                self._gpu.count_refusal(RuntimeError(reason))
        return self._gpu

    def _connect(self, peer: int, device: torch.device) -> tuple[Group, Group]:
        pair = sorted({self.rank, peer})
        bootstrap = StoreBootstrap(
            self._store, pair.index(self.rank), len(pair), (self._identity, pair)
        )
        bootstrap.check_peers = lambda: self._check_not_gone(peer)
        place, seconds = self._take_place(bootstrap, device), _seconds_of(self.timeout)
        blocks = max(1, 8 // self.size)  # So that few are gone even once all pairs are connected.
        options = {"max_blocks": blocks, "buffer_sends": True}
        return place.new_group(seconds, **options), place.new_group(seconds, **options)

    def _abort_heaps(self, reason: str) -> None:
        for place in self._places:
            place.heap.abort(reason)

    def _leave(self) -> None:
        while self._places:
            self._places.pop().leave()
        del self._store, self._bootstrap  # The next group may need the store's port or file.


@atexit.register
def _end_all() -> None:
    """A thread that is still inside a call would crash an interpreter that is shutting down."""
    for member in reversed(_members.copy()):
        member.end(GRACE_SECONDS)
