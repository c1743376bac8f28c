"""Runs a group's calls on a GPU, with the streams and lifetimes of PyTorch's NCCL backend."""

import contextlib
import datetime
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from userbuffers._c10d.collectives import Job
from userbuffers._c10d.errors import (
    BackendError,
    check,
    raise_for_call,
    refuse,
    tell_peers_of_refusal,
)
from userbuffers._c10d.work import NO_TIMEOUT, not_ended_within
from userbuffers._error import ErrorCode
from userbuffers._group import Group
from userbuffers._waiting import wait_until


class GpuWork(dist.Work):
    """`launch` is for a call that a batch holds back. It has to set `event`."""

    def __init__(self, results: Sequence[Tensor], launch: Callable[[], None] | None = None) -> None:
        super().__init__()
        self._results = list(results)
        self._launch = launch
        self.queue: GpuQueue
        self.event: torch.cuda.Event

    def _launched_event(self) -> torch.cuda.Event:
        launch, self._launch = self._launch, None
        if launch is not None:
            launch()
        if not hasattr(self, "event"):
            refuse("the batch of this message could not be launched", ErrorCode.INVALID_STATE)
        self.queue.check()
        return self.event

    def synchronize(self) -> None:
        event = self._launched_event()
        torch.cuda.current_stream(self.queue.group.device).wait_event(event)

    def block_current_stream(self) -> None:
        self.synchronize()

    def wait(self, timeout: datetime.timedelta = NO_TIMEOUT) -> bool:
        """Only the current stream waits. With a time-out, this thread does too."""
        self.synchronize()
        if timeout > NO_TIMEOUT:
            if not wait_until(self.event.query, timeout.total_seconds()):
                raise not_ended_within(timeout)
            self.queue.check()
        return True

    def is_completed(self) -> bool:
        return bool(self._launched_event().query())

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> Future[Any]:
        self._launched_event()
        future: Future[Any] = Future(devices=[self.queue.group.device])
        with torch.cuda.stream(self.queue.stream):  # Whoever takes the value waits for this stream.
            future.set_result(self._results)
        return future


class GpuQueue:
    """A synchronous call runs on the caller's stream, and an asynchronous one on the queue's own.

    The communicator keeps the calls of both streams in order.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        # PyTorch hands out a few streams of each priority in turn. These are seldom a program's.
        self.stream = torch.cuda.Stream(group.device, priority=-1)
        self._has_ended = False

    def check(self) -> None:
        if not self._has_ended:
            check(self.group)

    def event_after_calls(self) -> torch.cuda.Event:
        """It follows every call so far, on whichever stream."""
        with torch.cuda.stream(self.stream):
            self.run(lambda: self.group._handle.wait([]))
        event: torch.cuda.Event = self.stream.record_event()
        return event

    def stop(self, seconds: float | None = None) -> bool:
        """Lets the calls that have been made end. Gives whether they did so in time."""
        with contextlib.suppress(BackendError):  # A failed group's kernels end by themselves.
            if not wait_until(self.event_after_calls().query, seconds or math.inf):
                return False
            check(self.group)
            self._has_ended = True
        return True

    def run(self, job: Job) -> None:
        try:
            job()
        except BaseException as error:
            raise_for_call(self.group, error)

    def start(self, job: Job, results: Sequence[Tensor], inputs: Sequence[Tensor] = ()) -> GpuWork:
        work = GpuWork(results)
        self.launch(job, work, [*results, *inputs])
        return work

    def launch(self, job: Job, work: GpuWork, tensors: Sequence[Tensor]) -> None:
        self.stream.wait_stream(torch.cuda.current_stream(self.group.device))
        with torch.cuda.stream(self.stream):
            # The caller may drop them at any time, and need never wait for the work.
            for tensor in tensors:
                tensor.record_stream(self.stream)
            self.run(job)
            work.queue, work.event = self, self.stream.record_event()

    def count_refusal(self, error: BaseException) -> None:
        tell_peers_of_refusal(self.group, error)
