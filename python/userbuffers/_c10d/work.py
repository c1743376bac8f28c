"""What asynchronous calls on the CPU return."""

import datetime
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future, collect_all

from userbuffers._c10d.errors import BackendError
from userbuffers._error import ErrorCode

NO_TIMEOUT = datetime.timedelta(0)


def not_ended_within(timeout: datetime.timedelta) -> BackendError:
    return BackendError(
        f"the call has not ended within {timeout.total_seconds():g} s, and goes on",
        ErrorCode.TIMEOUT,
    )


class HostWork(dist.Work):
    """Some thread calls `finish`. `help_along` lets a thread that waits do the work itself."""

    def __init__(self, results: Sequence[Tensor], help_along: Callable[[Any], None]) -> None:
        super().__init__()
        self._results = list(results)
        self._help_along = help_along
        self._ended = threading.Event()
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        self._promises: list[Future[None]] = []

    def finish(self, error: BaseException | None = None) -> None:
        """It runs the callbacks of the futures."""
        with self._lock:
            self._error = error
            self._ended.set()
            promises, self._promises = self._promises, []
        for promise in promises:
            promise.set_result(None)

    def wait(self, timeout: datetime.timedelta = NO_TIMEOUT) -> bool:
        if timeout > NO_TIMEOUT:
            if not self._ended.wait(timeout.total_seconds()):
                raise not_ended_within(timeout)
        elif not self._ended.is_set():
            self._help_along(self)
            self._ended.wait()
        self.result()
        return True

    def is_completed(self) -> bool:
        return self._ended.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[Tensor]:
        if self._error is not None:
            raise self._error
        return self._results

    def get_future(self) -> Future[Any]:
        promise: Future[None] = Future()
        # PyTorch's C++ code, such as DDP, would take the error of `set_exception` for a value.
        future = promise.then(lambda _: self.result())
        with self._lock:
            if not self._ended.is_set():
                self._promises.append(promise)
                return future
        promise.set_result(None)
        return future


class JointWork(dist.Work):
    """Ends when all of its parts have."""

    def __init__(self, parts: list[dist.Work]) -> None:
        super().__init__()
        self._parts = parts

    def wait(self, timeout: datetime.timedelta = NO_TIMEOUT) -> bool:
        return all(part.wait(timeout) for part in self._parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def result(self) -> list[Tensor]:
        return [tensor for part in self._parts for tensor in part.result()]

    def get_future(self) -> Future[Any]:
        futures = [part.get_future() for part in self._parts]
        return collect_all(futures).then(lambda _: self.wait() and self.result())
