"""A send or receive on the CPU, and the bytes that travel for it."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from userbuffers._c10d.errors import BackendError
from userbuffers._c10d.tensors import alias
from userbuffers._c10d.work import HostWork
from userbuffers._error import ErrorCode

_DTYPES = sorted({one for one in vars(torch).values() if isinstance(one, torch.dtype)}, key=str)


@dataclasses.dataclass
class Address:
    """A process group, as its messages see it."""

    number: int
    """It differs between any two groups that have a pair of ranks in common."""
    ranks: Sequence[int]
    """The manager's number for each of its ranks."""
    timeout: float


class Message(HostWork):
    """A send, or a receive from any of `peers`. Its members number ranks as the manager does."""

    def __init__(
        self,
        address: Address,
        tensor: Tensor,
        peers: Sequence[int],
        tag: int,
        help_along: Callable[["Message"], None],
        start_clock: Callable[["Message"], None],
    ) -> None:
        super().__init__([tensor], help_along)
        self.address = address
        self.tensor = alias("the tensor", tensor, torch.device("cpu"))
        self.peers = [address.ranks[peer] for peer in peers]
        # The library's tag has 63 bits for the group, the caller's tag and the dtype.
        self.tag = address.number % 2**23 << 40 | tag % 2**32 << 8
        self.tag |= _DTYPES.index(self.tensor.dtype)
        self._start_clock = start_clock
        self._has_future = False

    def wants(self, peer: int, tag: int) -> bool:
        return tag >> 8 == self.tag >> 8 and peer in self.peers

    def check_fit(self, size: int, tag: int) -> None:
        """For a receive, and the bytes that it has been matched with."""
        if (size, tag) != (self.tensor.nbytes, self.tag):
            dtype = _DTYPES[tag & 0xFF]
            raise self.blame_peer(
                f"sends {size // dtype.itemsize} elements of {dtype}, but the receive is for "
                f"{self.tensor.numel()} of {self.tensor.dtype}",
                ErrorCode.MISMATCH,
            )

    def blame_peer(self, fault: str, code: ErrorCode) -> BackendError:
        if len(self.peers) > 1:
            return BackendError(f"every other rank {fault}", code)
        peer, rank = self.peers[0], self.source_rank()
        name = f"rank {rank}" if rank == peer else f"rank {rank} (world rank {peer})"
        return BackendError(f"{name} {fault}", code, peer, rank)

    def source_rank(self) -> int:
        return self.address.ranks.index(self.peers[0])

    def _source_rank(self) -> int:
        return self.source_rank()

    def get_future(self) -> Future[Any]:
        self._has_future = True
        self._start_clock(self)
        return super().get_future()

    def finish(self, error: BaseException | None = None) -> None:
        # A callback may wait for another message, which this thread moves. At exit none can start.
        if self._has_future and threading.main_thread().is_alive():
            threading.Thread(target=super().finish, args=[error], name="userbuffers").start()
        else:
            super().finish(error)
