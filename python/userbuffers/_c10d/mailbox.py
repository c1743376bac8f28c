"""Keeps sends and receives on the CPU moving, and gives them a deadline."""

import threading
import time
from collections.abc import Callable, Sequence

from torch import Tensor

from userbuffers._c10d.errors import BackendError, check
from userbuffers._c10d.message import Address, Message
from userbuffers._c10d.transfers import Transfers
from userbuffers._error import ErrorCode
from userbuffers._group import Group
from userbuffers._waiting import LONGEST_GAP, wait_until

_LONGEST_SLEEP = 0.001


class Mailbox:
    """Serves all process groups of one manager, over a communicator of its own. Thread-safe.

    A thread that waits for a message advances them all, and so does a thread of the mailbox's own
    while any is pending.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._lock = threading.Lock()
        self._transfers = Transfers(group, self._end)
        self._pending: set[Message] = set()
        self._seconds_awaited: dict[Message, float] = {}
        self._endings: list[tuple[Message, BackendError | None]] = []
        self._last_step = 0.0
        self._wake = threading.Event()
        self._is_closed = False
        self._thread: threading.Thread | None = None

    def send(self, address: Address, tensor: Tensor, peer: int, tag: int) -> Message:
        message = Message(address, tensor, [peer], tag, self._advance_until_end_of, self._await)
        return self._post(message, self._transfers.add_send)

    def receive(self, address: Address, tensor: Tensor, peers: Sequence[int], tag: int) -> Message:
        message = Message(address, tensor, peers, tag, self._advance_until_end_of, self._await)
        return self._post(message, self._transfers.add_receive)

    def has_left(self, peer: int) -> bool:
        return self._group._handle.has_left(peer)

    def cancel_receives(self, address: Address) -> None:
        """Those of a group that ends, unless they have begun."""
        self._step()
        with self._lock:
            for message in self._transfers.take_unmatched_receives(address):
                self._end(message, BackendError("its group has ended", ErrorCode.INVALID_STATE))
        self._step()

    def close(self, seconds: float) -> None:
        """The messages that are under way get that long to end."""
        if not wait_until(lambda: not (self._step() or self._pending), seconds):
            self._group.abort("it ended with a send or receive that it had not waited for")
            self._step()
        self._is_closed = True
        self._wake.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def _post(self, message: Message, add: Callable[[Message], None]) -> Message:
        check(self._group)
        with self._lock:
            if not self._pending:
                self._last_step = time.monotonic()
            self._pending.add(message)
            add(message)
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="userbuffers", daemon=True)
                self._thread.start()
        self._wake.set()
        self._step()
        return message

    def _await(self, message: Message) -> None:
        """A receive may listen for as long as it likes, until somebody waits for it."""
        with self._lock:
            if message in self._pending:
                self._seconds_awaited.setdefault(message, 0.0)

    def _advance_until_end_of(self, message: Message) -> None:
        self._await(message)
        while not message.is_completed():
            wait_until(lambda: self._step() or message.is_completed())

    def _serve(self) -> None:
        while not self._is_closed:
            self._wake.wait()
            self._wake.clear()
            last_move = time.monotonic()
            while self._pending:
                if self._step():
                    last_move = time.monotonic()
                else:
                    time.sleep(min((time.monotonic() - last_move) / 8, _LONGEST_SLEEP))

    def _step(self) -> bool:
        """Gives whether anything moved."""
        has_moved, interruption = False, None
        with self._lock:
            try:
                if self._pending:
                    has_moved = self._transfers.advance()
                    self._count_time()
            except BaseException as error:
                self._fail_all(error)
                interruption = None if isinstance(error, Exception) else error
            endings, self._endings = self._endings, []
        for message, failure in endings:  # Outside the lock, since a callback may send.
            message.finish(failure)
        if interruption is not None:
            raise interruption
        return has_moved or bool(endings)

    def _count_time(self) -> None:
        now = time.monotonic()
        passed, self._last_step = min(now - self._last_step, LONGEST_GAP), now
        for message in self._seconds_awaited:
            self._seconds_awaited[message] += passed
            if self._seconds_awaited[message] > (seconds := message.address.timeout):
                fault = f"has not matched a send or receive within {seconds:g} s"
                raise message.blame_peer(fault, ErrorCode.TIMEOUT)

    def _end(self, message: Message, error: BackendError | None) -> None:
        if message in self._pending:
            self._pending.remove(message)
            self._seconds_awaited.pop(message, None)
            self._endings.append((message, error))

    def _fail_all(self, cause: BaseException) -> None:
        """The peers may be in the middle of a message, so they have to fail too."""
        self._group.abort(cause)
        try:
            check(self._group)
        except BackendError as failure:
            for message in list(self._pending):
                self._end(message, cause if isinstance(cause, BackendError) else failure)
