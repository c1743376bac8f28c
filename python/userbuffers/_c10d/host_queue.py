"""Runs a group's collectives on the CPU, in the order of their calls."""

import collections
import queue
import threading
from collections.abc import Sequence

from torch import Tensor

from userbuffers._c10d.collectives import Job
from userbuffers._c10d.errors import raise_for_call, tell_peers_of_refusal
from userbuffers._c10d.work import HostWork
from userbuffers._group import Group


class HostQueue:
    """A worker thread runs the asynchronous calls, unless a thread that waits gets to them first.

    A call that a future's callback makes runs at once, ahead of the queue. It then has the same
    place on every rank, whether the callback was added before its future ended or after.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self._jobs: collections.deque[tuple[Job, HostWork]] = collections.deque()
        self._turn = threading.RLock()  # Its holder runs the jobs.
        self._thread_in_callbacks: int | None = None
        self._signals: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False ends the worker.
        self._worker: threading.Thread | None = None

    def run(self, job: Job) -> None:
        with self._turn:
            while self._jobs and self._thread_in_callbacks is None:
                self._complete(*self._jobs.popleft())
            self._execute(job)

    def start(self, job: Job, results: Sequence[Tensor], inputs: Sequence[Tensor] = ()) -> HostWork:
        work = HostWork(results, self._run_up_to)
        if self._thread_in_callbacks == threading.get_ident():
            self._complete(job, work)
            return work
        self._jobs.append((job, work))
        if self._worker is None:
            self._worker = threading.Thread(target=self._serve, name="userbuffers", daemon=True)
            self._worker.start()
        self._signals.put(True)
        return work

    def count_refusal(self, error: BaseException) -> None:
        self.start(lambda: tell_peers_of_refusal(self.group, error), [])

    def stop(self, seconds: float | None = None) -> bool:
        """Lets the calls that have been made end. Gives whether they did so in time."""
        if self._worker is None or self._thread_in_callbacks == threading.get_ident():
            return True
        self._signals.put(False)
        self._worker.join(seconds)
        return not self._worker.is_alive()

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
        outer, self._thread_in_callbacks = self._thread_in_callbacks, threading.get_ident()
        try:
            work.finish(failure)
        finally:
            self._thread_in_callbacks = outer
        if failure is not None and not isinstance(failure, Exception):
            raise failure  # Ctrl-C is for the thread, whichever call it has ended.

    def _run_up_to(self, work: HostWork) -> None:
        # The holder of the turn may go on to a later call, which must not hold this thread up.
        if self._turn.acquire(blocking=False):
            try:
                while self._jobs and not work.is_completed():
                    self._complete(*self._jobs.popleft())
            finally:
                self._turn.release()

    def _serve(self) -> None:
        while self._signals.get():
            with self._turn:
                while self._jobs:
                    self._complete(*self._jobs.popleft())
