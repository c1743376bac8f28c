"""What asynchronous calls return: the work of the CPU, and those that wrap other works."""

import datetime
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _register_work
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

    def synchronize(self) -> None:
        for part in self._parts:
            part.synchronize()

    def block_current_stream(self) -> None:
        for part in self._parts:
            part.block_current_stream()

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def result(self) -> list[Tensor]:
        return [tensor for part in self._parts for tensor in part.result()]

    def get_future(self) -> Future[Any]:
        futures = [part.get_future() for part in self._parts]
        return collect_all(futures).then(lambda _: self.wait() and self.result())


class RegisteredWork(JointWork):
    """A work that `wait_tensor` can find through its outputs' storages, until it is waited for."""

    _open_by_storage: ClassVar[Counter[int]] = Counter()
    _lock = threading.Lock()

    def __init__(self, work: dist.Work, outputs: Sequence[Tensor]) -> None:
        super().__init__([work])
        self._work = work
        self._outputs = {x.untyped_storage()._cdata: x for x in outputs if not x.is_sparse}
        with self._lock:
            self._open_by_storage.update(self._outputs.keys())
        for output in self._outputs.values():
            _register_work(output, self)

    def wait(self, timeout: datetime.timedelta = NO_TIMEOUT) -> bool:
        self._work.wait(timeout)
        with self._lock:
            outputs, self._outputs = self._outputs, {}
            RegisteredWork._open_by_storage -= Counter(outputs.keys())
            idle = [x for storage, x in outputs.items() if storage not in self._open_by_storage]
        # Only this takes works out of PyTorch's registry, and it waits for all of a storage's.
        for output in idle:
            torch.ops._c10d_functional.wait_tensor(output)
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_success(self) -> bool:
        return self._work.is_success()

    def exception(self) -> Any:
        return self._work.exception()

    def get_future(self) -> Future[Any]:
        return self._work.get_future()

    def _source_rank(self) -> int:
        return self._work._source_rank()
