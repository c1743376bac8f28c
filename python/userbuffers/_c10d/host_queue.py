"""Runs a group's collectives on the CPU, in the order of their calls."""

import collections
import queue
import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.futures import Future

from userbuffers._c10d.callbacks import order_callbacks_of
from userbuffers._c10d.collectives import Job
from userbuffers._c10d.errors import raise_for_call, tell_peers_of_refusal
from userbuffers._c10d.work import HostWork
from userbuffers._group import Group


def _hold_place() -> None:
    """The job of a callback, which runs once this has."""


class _QueuedWork(HostWork):
    def __init__(self, results: Sequence[Tensor], owner: "HostQueue") -> None:
        super().__init__(results, owner.run_up_to)
        self._next_turn = owner.next_turn

    def get_future(self) -> Future[Any]:
        future = super().get_future()
        order_callbacks_of(future, self._next_turn)
        return future


class HostQueue:
    """A worker thread runs the asynchronous calls, unless a thread that waits gets to them first.

    A call from a future's callback ends before it returns, since the callback may wait for it.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self._jobs: collections.deque[tuple[Job, HostWork]] = collections.deque()
        self._turn = threading.RLock()  # Its holder runs the jobs.
        self._thread_in_callbacks: int | None = None
        self._is_holding_place = False  # Then a callback's calls go ahead of the queue.
        self._places_held = self._places_passed = 0
        self._signals: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False ends the worker.
        self._worker: threading.Thread | None = None

    def run(self, job: Job) -> None:
        with self._turn:
            self._catch_up()
            self._execute(job)

    def start(self, job: Job, results: Sequence[Tensor], inputs: Sequence[Tensor] = ()) -> HostWork:
        work = _QueuedWork(results, self)
        if self._is_in_callback():
            self._catch_up()
            self._complete(job, work)
            return work
        self._jobs.append((job, work))
        if self._worker is None:
            self._worker = threading.Thread(target=self._serve, name="userbuffers", daemon=True)
            self._worker.start()
        self._signals.put(True)
        return work

    def next_turn(self, is_ready: bool) -> Future[Any] | None:
        """Callbacks keep their order too, since they may make calls on another group."""
        if self._is_in_callback() or (is_ready and self._places_passed == self._places_held):
            return None
        self._places_held += 1
        return HostWork.get_future(self.start(_hold_place, []))

    def run_up_to(self, work: HostWork) -> None:
        # The holder of the turn may go on to a later call, which must not hold this thread up.
        if self._turn.acquire(blocking=False):
            try:
                while self._jobs and not work.is_completed():
                    self._complete(*self._jobs.popleft())
            finally:
                self._turn.release()

    def count_refusal(self, error: BaseException) -> None:
        self.start(lambda: tell_peers_of_refusal(self.group, error), [])

    def stop(self, seconds: float | None = None) -> bool:
        """Lets the calls that have been made end. Gives whether they did so in time."""
        if self._worker is not None and not self._is_in_callback():
            self._signals.put(False)
            self._worker.join(seconds)
            if self._worker.is_alive():
                return False
        if has_turn := self._turn.acquire(timeout=-1 if seconds is None else seconds):
            self._turn.release()
        return has_turn

    def _is_in_callback(self) -> bool:
        return self._thread_in_callbacks == threading.get_ident()

    def _catch_up(self) -> None:
        while self._jobs and not self._is_holding_place:
            self._complete(*self._jobs.popleft())

    def _execute(self, job: Job) -> None:
        try:
            job()
        except BaseException as error:
            raise_for_call(self.group, error)

    def _complete(self, job: Job, work: HostWork) -> None:
        failure = None
        try:
            self._execute(job)
        except BaseException as error:
            failure = error
        outer = self._thread_in_callbacks, self._is_holding_place
        self._thread_in_callbacks = threading.get_ident()
        self._is_holding_place |= job is _hold_place
        try:
            work.finish(failure)
        finally:
            self._thread_in_callbacks, self._is_holding_place = outer
            self._places_passed += job is _hold_place
        if failure is not None and not isinstance(failure, Exception):
            raise failure  # Ctrl-C is for the thread, whichever call it has ended.

    def _serve(self) -> None:
        while self._signals.get():
            with self._turn:
                self._catch_up()
