"""Matches sends and receives on the CPU under gloo's rules.

The library delivers the messages of two ranks in order. A receive of c10d chooses its message by
group and tag, and may take it from any rank. So a rank looks at each message that arrives, and sets
it aside if it stands in front of one that may be wanted.
"""

import collections
import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from userbuffers._c10d.errors import BackendError
from userbuffers._c10d.message import Address, Message
from userbuffers._c10d.tensors import flat, overlap, room_for, store
from userbuffers._error import ErrorCode
from userbuffers._group import Group

ops = torch.ops.userbuffers

_OPEN_SENDS_FOR_EACH_PEER = 8


@dataclasses.dataclass(eq=False)
class _Transfer:
    peer: int
    tag: int
    data: Tensor
    """Bytes."""
    is_send: bool
    message: Message | None = None
    """Nothing while it is set aside."""
    has_ended: bool = False


def _bytes_of(data: Tensor) -> Tensor:
    return data.as_strided((data.numel(),), (1,)).view(torch.uint8)


class Transfers:
    """Only `advance` calls the library, or `on_end`. It is for one thread at a time."""

    def __init__(
        self, group: Group, on_end: Callable[[Message, BackendError | None], None]
    ) -> None:
        self._group = group
        self._on_end = on_end
        self._sends = [collections.deque[Message]() for _ in range(group.world_size)]
        self._receives: list[Message] = []  # Those that have not been matched.
        self._wanted = collections.Counter[int]()  # How many of those each peer could match.
        self._set_aside: list[_Transfer] = []
        self._open: dict[int, _Transfer] = {}  # By ticket.
        self._ended: list[_Transfer] = []

    def add_send(self, message: Message) -> None:
        self._sends[message.peers[0]].append(message)

    def add_receive(self, message: Message) -> None:
        for transfer in self._set_aside:
            if message.wants(transfer.peer, transfer.tag):
                self._set_aside.remove(transfer)
                message.peers, transfer.message = [transfer.peer], message
                if transfer.has_ended:
                    self._ended.append(transfer)
                return
        self._receives.append(message)
        self._wanted.update(message.peers)

    def take_unmatched_receives(self, address: Address) -> list[Message]:
        return [self._take(one) for one in self._receives.copy() if one.address is address]

    def advance(self) -> bool:
        """Waits for nothing, and gives whether anything moved."""
        self._open_sends()
        self._open_receives()
        tickets, has_moved = self._group._handle.poll()
        for ticket in tickets:
            transfer = self._open.pop(ticket)
            transfer.has_ended = True
            self._ended.append(transfer)
        ended, self._ended = self._ended, []
        for transfer in ended:
            self._deliver(transfer)
        return has_moved

    def _take(self, receive: Message) -> Message:
        self._receives.remove(receive)
        self._wanted -= collections.Counter(receive.peers)
        return receive

    def _overlaps_open(self, data: Tensor, is_send: bool) -> bool:
        """The library refuses to receive into memory that another open message uses."""
        others = (one for one in self._open.values() if not (is_send and one.is_send))
        return any(overlap(data, other.data) for other in others)

    def _open_sends_to(self, peer: int) -> int:
        return sum(one.is_send and one.peer == peer for one in self._open.values())

    def _open_sends(self) -> None:
        for peer, waiting in enumerate(self._sends):
            while waiting and self._open_sends_to(peer) < _OPEN_SENDS_FOR_EACH_PEER:
                message = waiting.popleft()
                data = _bytes_of(flat(message.tensor))
                if self._overlaps_open(data, is_send=True):
                    data = data.clone()
                ticket, _ = ops._isend(data, peer, tag=message.tag, group_name=self._group.name)
                self._open[ticket] = _Transfer(peer, message.tag, data, True, message)

    def _open_receives(self) -> None:
        busy = {one.peer for one in self._open.values() if not one.is_send}
        gone = set()
        for peer in self._wanted.keys() - busy:
            has_left = self._group._handle.has_left(peer)
            if envelope := self._group._handle.probe(peer):
                self._open_receive(peer, *envelope)
            elif has_left:
                gone.add(peer)
        if not gone:
            return
        for message in [one for one in self._receives if gone.issuperset(one.peers)]:
            self._take(message)
            self._on_end(message, message.blame_peer("has died or left", ErrorCode.PEER_LOST))

    def _open_receive(self, peer: int, size: int, tag: int) -> None:
        message = next((one for one in self._receives if one.wants(peer, tag)), None)
        data = None
        if message is not None:
            self._take(message).peers = [peer]
            message.check_fit(size, tag)
            data = _bytes_of(room_for(message.tensor))
        if data is None or self._overlaps_open(data, is_send=False):
            data = torch.empty(size, dtype=torch.uint8, device="cpu")
        transfer = _Transfer(peer, tag, data, False, message)
        if message is None:
            self._set_aside.append(transfer)
        self._open[ops._irecv(data, peer, tag=tag, group_name=self._group.name)] = transfer

    def _deliver(self, transfer: _Transfer) -> None:
        message, data = transfer.message, transfer.data
        if message is None:
            return
        if not transfer.is_send:
            message.check_fit(len(data), transfer.tag)
            if len(data) and data.data_ptr() != message.tensor.data_ptr():
                store(message.tensor, data.view(message.tensor.dtype))
        self._on_end(message, None)
