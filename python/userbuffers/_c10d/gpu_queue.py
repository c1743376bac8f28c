"""Runs a group's calls on a GPU, with the streams and lifetimes of PyTorch's NCCL backend."""

import contextlib
import datetime
import math
import os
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
from userbuffers._streams import record_cuda_stream
from userbuffers._waiting import wait_until


def _as_current(stream: torch.Stream) -> torch.Stream:
    """For `with`. The object remembers the stream that it replaces, so threads cannot share one."""
    return torch.Stream(stream.stream_id, stream.device_index, stream.device_type)


class _Loan:
    """Keeps the memory of an asynchronous call's tensors, which the caller may drop at any time.

    Recording the call's own stream on them would do that too, but a capture could then never reuse
    their memory. So it records the stream that has waited, which is free if that allocated them.
    """

    def __init__(self, tensors: Sequence[Tensor], stream: torch.Stream) -> None:
        self._tensors = [tensor.data for tensor in tensors]  # The caller may rebind its own.
        self._stream = stream

    def end_after(self, stream: torch.Stream) -> None:
        """`stream` has waited for the call."""
        while self._tensors:
            tensor = self._tensors.pop()
            if type(tensor) is Tensor:
                record_cuda_stream(tensor, stream)
            else:  # A subclass may keep its data in another tensor.
                tensor.record_stream(stream)

    def __del__(self) -> None:
        self.end_after(self._stream)


class GpuWork(dist.Work):
    """`launch` is for a call that a batch holds back. It has to set `event`."""

    def __init__(self, results: Sequence[Tensor], launch: Callable[[], None] | None = None) -> None:
        super().__init__()
        self._results = list(results)
        self._launch = launch
        self.queue: GpuQueue
        self.event: torch.Event
        self.loan: _Loan

    def _launched_event(self) -> torch.Event:
        launch, self._launch = self._launch, None
        if launch is not None:
            launch()
        if not hasattr(self, "event"):
            refuse("the batch of this message could not be launched", ErrorCode.INVALID_STATE)
        self.queue.check()
        return self.event

    def synchronize(self) -> None:
        event = self._launched_event()
        stream = self.queue.callers_stream()
        stream.wait_event(event)
        self.loan.end_after(stream)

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
        event, stream = self._launched_event(), self.queue.stream
        if event is not self.queue.last_event:  # A later call may wait for the future's reader.
            stream = torch.Stream(self.queue.group.device)  # At this priority, it is no queue's.
            stream.wait_event(event)
        future: Future[Any] = Future(devices=[self.queue.group.device])
        with _as_current(stream):  # Whoever takes the value waits for this stream.
            future.set_result(self._results)
        return future


class GpuQueue:
    """A synchronous call runs on the caller's stream, and an asynchronous one on the queue's own.

    The communicator keeps the calls of both streams in order.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        # PyTorch hands out a few streams of each priority in turn. These are seldom a program's.
        self.stream = torch.Stream(group.device, priority=-1)
        self.last_event: torch.Event | None = None  # It follows all that `stream` holds.
        self._has_ended = False
        if os.environ.get("NCCL_GRAPH_MIXING_SUPPORT") != "0":
            group._handle.order_replays()

    def callers_stream(self) -> torch.Stream:
        return torch.accelerator.current_stream(self.stream.device_index)

    def check(self) -> None:
        if not self._has_ended:
            check(self.group)

    def event_after_calls(self) -> torch.Event:
        """It follows every call so far, on whichever stream."""
        return self._run_on_stream(lambda: self.group._handle.wait([]))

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
        self.stream.wait_stream(self.callers_stream())
        work.loan = _Loan(tensors, self.stream)
        work.queue, work.event = self, self._run_on_stream(job)

    def _run_on_stream(self, job: Job) -> torch.Event:
        self.last_event = None
        with _as_current(self.stream):
            self.run(job)
        self.last_event = self.stream.record_event()
        return self.last_event

    def count_refusal(self, error: BaseException) -> None:
        tell_peers_of_refusal(self.group, error)
