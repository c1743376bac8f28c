"""How ranks find each other: an all-gather of bytes, over something that the caller gives."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence

from userbuffers import _native
from userbuffers._error import Error
from userbuffers._waiting import wait_until


class LateError(TimeoutError):
    """`late_rank` becomes the `rank` of the set-up call's error."""

    def __init__(self, seconds: float, late: Sequence[int] = ()) -> None:
        names = f": no word from rank {', '.join(map(str, late))}" if late else ""
        super().__init__(f"not every rank arrived within {seconds:g} s{names}")
        self.late_rank = late[0] if late else None


class LostError(Exception):
    """The set-up call's error becomes a `peer_lost` of `lost_rank`."""

    def __init__(self, text: str, lost_rank: int) -> None:
        super().__init__(text)
        self.lost_rank = lost_rank


def finish(is_done: Callable[[], bool], seconds: float, buffers: object) -> bool:
    """Waits for a transfer that cannot be cancelled, and gives whether it ended in time."""
    has_ended = False
    try:
        has_ended = wait_until(is_done, seconds)
    finally:
        if not has_ended:
            _native.keep_forever((is_done, buffers))  # A late rank may still write to them.
    return has_ended


class Bootstrap(abc.ABC):
    """The native code calls `all_gather` and `while_waiting`, inside set-up calls."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank = rank
        self.world_size = world_size
        self.raised: BaseException | None = None
        """The native code leaves here what either of them raised."""

    @abc.abstractmethod
    def all_gather(self, mine: bytes, seconds: float) -> bytes: ...

    def while_waiting(self) -> None:  # noqa: B027 (most transports move by themselves)
        """Keeps the caller's own messages moving. Like any Python code, it also lets Ctrl-C in."""

    def close(self) -> None:  # noqa: B027 (most hold nothing that has to be freed)
        """Local."""

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Around a set-up call, whose own error has only the text of what Python raised."""
        try:
            yield
        except Error as error:
            raised, self.raised = self.raised, None
            if raised is None or isinstance(raised, Exception):
                raise error from raised
            raise raised from None  # Ctrl-C stays what it is.
