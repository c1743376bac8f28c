import contextlib
import dataclasses
import enum
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Literal, TypeVar

import torch

from userbuffers import _native
from userbuffers._autograd import forbid_backward
from userbuffers._error import Error, ErrorCode
from userbuffers._refusals import counting_refusals

_Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]
_Progress = Callable[[int, int], object]
_Self = TypeVar("_Self", bound="StreamReader")


class ReadPath(enum.IntEnum):
    """How bytes travelled. `CUFILE` is either of the two before it."""

    NONE = 0
    HOST = 1
    PINNED = 2
    CUFILE_DIRECT = 3
    CUFILE_COMPATIBILITY = 4
    CUFILE = 5


@dataclasses.dataclass(frozen=True)
class ReadReport:
    path: ReadPath
    reason: str
    """For people: the wording may change."""


def _range_to_fill(out: torch.Tensor) -> tuple[int, int]:
    """Checks the tensor, tells autograd that it is overwritten, and gives its address and size."""

    def refuse(complaint: str) -> Error:
        return Error(f"out {complaint}", ErrorCode.INVALID_ARGUMENT)

    if not isinstance(out, torch.Tensor):
        raise refuse(f"has the type {type(out).__name__}, but must be a tensor")
    if out.device.type not in ("cpu", "cuda"):
        raise refuse(f"is on {out.device}, but must be on the CPU or a GPU")
    if out.layout != torch.strided or not out.is_contiguous() or out.is_conj() or out.is_neg():
        raise refuse("must be contiguous, and no conjugated or negated view")
    size = out.numel() * out.element_size()
    storage, needed = out.untyped_storage(), out.storage_offset() * out.element_size() + size
    if size > 0 and storage.nbytes() < needed:
        raise refuse(
            f"has a storage of {storage.nbytes()} bytes, but needs {needed}; was it freed?"
        )
    try:
        if torch.is_grad_enabled():
            _native.call_untraced(forbid_backward, [], [out])
    except RuntimeError as error:
        raise refuse(f"may not be overwritten, by autograd's rules: {error}") from error
    torch.autograd.graph.increment_version(out)
    return out.data_ptr(), size


class StreamReader:
    """Reads a file through the system's page cache, into tensors on the CPU or a GPU.

    `on_progress(done, total)` gets a read's bytes now and then, on the reading thread. If it
    raises, so does the read. An error leaves the open file and the cursor as they were.
    """

    __module__ = "userbuffers"

    def __init__(self, path: _Path | None = None, *, on_progress: _Progress | None = None) -> None:
        self._start("off", path, on_progress)

    def _start(self, mode: str, path: _Path | None, on_progress: _Progress | None) -> None:
        self._native = _native.Reader(mode)
        self._unlock()
        _readers.add(self)
        self.on_progress = on_progress
        if path is not None:
            self.open(path)

    def _unlock(self) -> None:
        self._lock = threading.RLock()
        self._is_busy = False

    @contextlib.contextmanager
    def _changing(self) -> Iterator[_native.Reader]:
        with self._lock:
            if self._is_busy:
                raise Error("on_progress may not change its reader", ErrorCode.INVALID_STATE)
            self._is_busy = True
            try:
                yield self._native
            finally:
                self._is_busy = False

    def _report(self, done: int, total: int) -> None:
        """It also lets Ctrl-C in."""
        if self.on_progress is not None:
            self.on_progress(done, total)

    def open(self, path: _Path) -> None:
        """Opens a regular file read-only, in place of any other."""
        with self._changing() as reader:
            reader.open(os.fsencode(path))

    def close(self) -> None:
        with self._changing() as reader:
            reader.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        with self._lock:
            return self._native.is_open()

    @property
    def size(self) -> int:
        """As it was when the file was opened."""
        with self._lock:
            return self._native.size()

    @property
    def last_read(self) -> ReadReport:
        """The path of the latest bytes, and why."""
        with self._lock:
            path, reason = self._native.last_read()
        return ReadReport(ReadPath(path), reason)

    def tell(self) -> int:
        with self._lock:
            return self._native.position()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """As a file's."""
        with self._changing() as reader:
            return reader.seek(offset, whence)

    def reset(self) -> None:
        """Moves the cursor to the start."""
        self.seek(0)

    def readinto(self, out: torch.Tensor) -> int:
        """Fills a tensor's bytes in the order of the current stream, and gives their count.

        That is less than the tensor has only at the end of the file.
        """
        address, size = _range_to_fill(out)
        stream = 0
        if out.is_cuda or (torch.cuda.is_initialized() and out.is_pinned()):
            stream = torch.cuda.current_stream(out.device if out.is_cuda else None).cuda_stream
        with self._changing() as reader:
            return reader.read(address, size, stream, self._report)

    def collective_open(self, path: _Path, group_name: str | None = None) -> None:
        """`open` on every rank. If one cannot, or the files differ, all get the error."""
        with counting_refusals(group_name), self._changing() as reader:
            reader.collective_open(group_name, os.fsencode(path))

    def collective_readinto(self, out: torch.Tensor, group_name: str | None = None) -> int:
        """`readinto` of the same bytes on every rank, each of which takes one part from its file.

        It waits for the current stream. If one rank cannot read, all get its error.
        """
        with counting_refusals(group_name), self._changing() as reader:
            try:
                address, size = _range_to_fill(out)
            except Error:
                with contextlib.suppress(Error):  # This tells the peers.
                    reader.collective_read(group_name, 0, 1, self._report)
                raise
            return reader.collective_read(group_name, address, size, self._report)


_readers: weakref.WeakSet[StreamReader] = weakref.WeakSet()


def _unlock_readers() -> None:
    """A forked child has none of the threads that were reading at the fork."""
    for reader in _readers:
        reader._unlock()


os.register_at_fork(after_in_child=_unlock_readers)


class GdsStreamReader(StreamReader):
    """A StreamReader whose reads into a GPU go through GPUDirect Storage.

    Where cuFile is absent or refuses the file, "auto" does without it and "required" raises.
    """

    __module__ = "userbuffers"

    def __init__(
        self,
        path: _Path | None = None,
        mode: Literal["auto", "required", "off"] = "auto",
        *,
        on_progress: _Progress | None = None,
    ) -> None:
        self._start(mode, path, on_progress)
