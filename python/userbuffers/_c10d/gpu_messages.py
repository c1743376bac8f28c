"""Sends and receives on a GPU, under NCCL's rules: in order for each pair, and with no tags.

Each direction of each pair has a communicator and a stream of its own. So a message starts at once,
and holds up no other.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from userbuffers._c10d.errors import refuse
from userbuffers._c10d.gpu_queue import GpuQueue, GpuWork
from userbuffers._c10d.tensors import alias, flat, room_for, write_back
from userbuffers._group import Group

ops = torch.ops.userbuffers

Connect = Callable[[int, torch.device], tuple[Group, Group]]
"""Makes two groups with a peer: for the messages of the lower rank, and for those of the higher."""


class _Message(NamedTuple):
    peer: int
    is_send: bool
    tensor: Tensor
    work: GpuWork


class GpuMessages:
    def __init__(self, rank: int, connect: Connect) -> None:
        self._rank = rank
        self._connect = connect
        self.queues: dict[int, list[GpuQueue]] = {}  # By peer.
        self._batch: list[_Message] = []
        self._missing: float = 0

    def all_queues(self) -> list[GpuQueue]:
        return [queue for pair in self.queues.values() for queue in pair]

    def expect_batch(self, messages: float = math.inf) -> None:
        """Holds back that many messages, or all up to `launch_batch`."""
        self.launch_batch()
        self._missing = messages

    def post(self, tensor: Tensor, peer: int, is_send: bool) -> GpuWork:
        queues = self.queues.get(peer)
        data = alias("the tensor", tensor, queues[0].group.device if queues else tensor.device)
        work = GpuWork([tensor], self.launch_batch)
        self._batch.append(_Message(peer, is_send, data, work))
        self._missing -= 1
        if self._missing <= 0:
            self.launch_batch()
        return work

    def launch_batch(self) -> None:
        """All ranks connect and launch in one order, that of the pairs and then of the senders.

        So no ring of ranks waits for itself, even if the GPU runs their streams one after another.
        """
        batch, self._batch, self._missing = self._batch, [], 0
        batch.sort(key=lambda one: (one.peer, self._direction(one)))
        for message in batch:
            if message.peer not in self.queues:
                groups = self._connect(message.peer, message.tensor.device)
                self.queues[message.peer] = [GpuQueue(group) for group in groups]
        own = [one for one in batch if one.peer == self._rank]
        sends, receives = ([one for one in own if one.is_send == way] for way in (True, False))
        if len(sends) != len(receives):
            refuse("a rank's send to itself needs its receive in the same batch")
        for send, receive in zip(sends, receives, strict=True):
            self._launch(receive, send.tensor)
            send.work.queue, send.work.event = receive.work.queue, receive.work.event
            send.work.loan = receive.work.loan
        for message in batch:
            if message.peer != self._rank:
                self._launch(message)

    def _direction(self, message: _Message) -> int:
        return int(message.is_send == (self._rank > message.peer))

    def _launch(self, message: _Message, *from_self: Tensor) -> None:
        queue = self.queues[message.peer][self._direction(message)]
        peer, name = int(message.peer > self._rank), queue.group.name

        def job() -> None:
            if message.is_send:
                ops.send.default(flat(message.tensor), peer, group_name=name)
                return
            data, sent = room_for(message.tensor), [flat(one) for one in from_self]
            ops.send_recv.default(sent, [peer] * len(sent), [data], [peer], group_name=name)
            write_back(message.tensor, data)

        queue.launch(job, message.work, [message.tensor, *from_self])
