import contextlib
import dataclasses
import datetime
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import torch

from userbuffers import _names, _native
from userbuffers._bootstrap import Bootstrap
from userbuffers._bootstrap_choice import bootstrap_for_recovery
from userbuffers._error import Error, ErrorCode
from userbuffers._group import Group
from userbuffers._pools import GraphPool, HeapMemPool
from userbuffers._registration import Registration, check_no_capture, storages_of
from userbuffers._sub_groups import as_int32, prepare_sub_group
from userbuffers._waiting import spell_duration
from userbuffers._watcher import Watcher, end_the_worker

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm
    from torch._C._distributed_c10d import Store
    from torch.distributed import ProcessGroup


@dataclasses.dataclass(frozen=True)
class Descriptor:
    """Where a region lies in its rank's heap."""

    address: int
    segment: int
    offset: int
    size: int


@dataclasses.dataclass(frozen=True)
class Usage:
    """One rank's figures. Sizes are in bytes."""

    capacity: int
    in_use: int
    """By live regions. Each segment of `mem_pool` is one."""
    peak: int
    graph_held: int
    """In no live region, but kept for graphs."""
    overhead: int
    """Beside the heap."""
    staged_calls: int
    """Two-shot calls in which peers could not reach a buffer of this rank, so that its data went
    through scratch. A captured call counts once."""


class UserBuffersManager(Group):
    """One rank's heap, and the group of all ranks. `userbuffers.initialize` makes it.

    Of the methods that it adds to `Group`, only `sub_group`, `reserve`, `register_memory`,
    `register_graph_inputs`, `suspend`, `resume` and `recover` wait for other ranks.
    """

    __module__ = "userbuffers"

    def __init__(
        self,
        name: str | None,
        origin: Bootstrap | bytes,
        options: dict[str, str],
        on_error: Callable[[Error], object] | None,
    ) -> None:
        """`origin` is the bootstrap of a new group, or the blueprint for a newcomer."""
        self._bootstrap = origin if isinstance(origin, Bootstrap) else None
        self._is_open = True
        self._is_recovering = False
        self._recoveries = 0
        self._mem_pool: HeapMemPool | None = None
        self._graph_pool: GraphPool | None = None
        self._is_fatal = on_error is end_the_worker
        self._watcher = Watcher(on_error) if on_error else None
        alarm = self._watcher.alarm if self._watcher else -1
        with self._using_bootstrap():
            handle = _native.Handle(name, origin, options, alarm, self._is_fatal)
        super().__init__(name, handle)
        if self._watcher:
            self._watcher.start(self._handle.check)

    @property
    def manager(self) -> "UserBuffersManager":
        return self

    @property
    def mem_pool(self) -> torch.cuda.MemPool:
        """For `torch.cuda.use_mem_pool`, under which PyTorch allocates from the heap."""
        self._handle.check_usable()
        if self._device.type != "cuda":
            raise Error(
                "mem_pool is for CUDA, and this manager is on the host; use the operators linear "
                "or create_userbuffers_tensor",
                ErrorCode.UNSUPPORTED,
            )
        if self._mem_pool is None:
            self._mem_pool = HeapMemPool(self._handle)
            self._mem_pool.graph_pool = self._graph_pool
        return self._mem_pool

    def sub_group(
        self,
        ranks: Iterable[int],
        *,
        name: str,
        timeout: float | datetime.timedelta | str | None = None,
        algorithm: str | None = None,
        max_blocks: int | None = None,
        buffer_sends: bool = False,
    ) -> Group:
        """Makes a sub-group whose rank `i` is this manager's rank `ranks[i]`.

        Only those ranks call this, all with the same list. Ranks that are together in several
        sub-groups make them in the same order. With `buffer_sends`, a small send ends without
        waiting for its receive. The other arguments are as for `split`.
        """
        options = prepare_sub_group(name, timeout, algorithm, max_blocks)
        members = [as_int32(f"ranks[{index}]", rank) for index, rank in enumerate(ranks)]
        with self._setting_up():
            handle = self._handle.of_ranks(name, members, options, bool(buffer_sends))
        return self._adopt(name, handle)

    def reserve(self, size: int | str) -> None:
        """Adds a segment of `size` bytes to the heap. Collective, and sizes may differ by rank."""
        with self._setting_up():
            self._handle.reserve(str(size))

    def register_memory(self, *tensors: torch.Tensor) -> Registration:
        """Lets peers read these tensors in place, where they are the input of a large call.

        Collective, and ranks may pass different numbers of tensors, or none. It registers the whole
        segments of PyTorch's allocator that hold the tensors' storages. Memory that peers cannot
        map is accepted and left as it is. One rank's bad argument raises on every rank.
        """
        with self._setting_up():
            with self._refusing_on_all_ranks():
                check_no_capture(self._device)
                storages = storages_of(tensors, self._device)
                ranges = [(storage.data_ptr(), storage.nbytes()) for storage in storages]
            return Registration(self._handle.register_memory(ranges), storages)

    def register_graph_inputs(self) -> Registration:
        """The same for all memory that a live graph has as the input of a large call. Collective.

        Call it after the captures. It keeps no tensor alive, so close it before you drop the graphs
        and their tensors.
        """
        with self._setting_up():
            with self._refusing_on_all_ranks():
                check_no_capture(self._device)
            return Registration(self._handle.register_graph_inputs(), [])

    def suspend(self, keep_contents: bool = True) -> None:
        """Waits for this process's work on the device, and gives the manager's memory back.

        Collective, but a manager that is asleep returns at once. Tensors, sub-groups and graphs
        stay valid. Until `resume`, operators raise, and nothing may touch or even print a tensor of
        the heap. With `keep_contents`, the data of those tensors waits in host memory.
        """
        with self._setting_up():
            self._handle.suspend(bool(keep_contents))

    def resume(self) -> None:
        """Takes the memory again, at the same addresses.

        Collective, but a manager that is awake returns at once. If it fails, all ranks stay asleep
        and can try again.
        """
        with self._setting_up():
            self._handle.resume()

    @property
    def is_asleep(self) -> bool:
        """Whether its heap has no memory, as after `suspend`. Local."""
        return self._handle.is_asleep()

    def recover(
        self,
        bootstrap: "Store | ProcessGroup | Intracomm | None",
        timeout: float | datetime.timedelta | str | None = None,
    ) -> None:
        """Forms the group again, and clears its failure. If it fails, it can be tried again.

        Collective over the survivors, and a newcomer for each lost rank. All keep their ranks,
        tensors, sub-groups and graphs. Requests that are open end, and can no longer be waited for.

        The ranks meet over `bootstrap`, which is a torch.distributed store or anything that
        `initialize` takes as `group`. Later set-up calls use it too. A store can serve any number
        of recoveries, but only one group. `timeout` limits the wait for the others to come, and is
        the manager's own by default.
        """
        self._handle.check_usable()
        time = None if timeout is None else str(spell_duration(timeout))
        new = bootstrap_for_recovery(bootstrap, self._rank, self._world_size)
        unused: Bootstrap | None = new
        self._is_recovering = True
        try:
            with new.in_use():
                self._handle.recover(new, time)
            unused, self._bootstrap = self._bootstrap, new
            self._recoveries += 1
        finally:
            self._is_recovering = False
            if unused is not None:
                unused.close()
        for group in list(_names.groups.values()):
            if group.manager is self:
                group._handle.clear_requests()

    def blueprint(self) -> bytes:
        """What `userbuffers.initialize_newcomer` needs to replace this rank.

        Take it once the rank has made its sub-groups, and store it outside this process.
        """
        return self._handle.blueprint()

    def find(self, tensor: torch.Tensor) -> Descriptor | None:
        """The region of the heap that holds the tensor, or None if it is outside the heap."""
        found = self._handle.find(tensor.data_ptr())
        return None if found is None else Descriptor(*found)

    def mark_used(self, tensor: torch.Tensor, stream: torch.cuda.Stream) -> None:
        """The same as `tensor.record_stream(stream)`, except that it accepts a CPU tensor."""
        self._handle.check_process()
        if tensor.is_cuda:  # The host has no streams.
            tensor.record_stream(stream)

    def usage(self) -> Usage:
        return Usage(*self._handle.usage())

    def describe(self) -> str:
        """What was chosen and why. For people: the wording may change."""
        return self._handle.describe()

    @property
    def _is_alone(self) -> bool:
        """Whether it is a newcomer that has not joined its group yet."""
        return self._is_open and self._bootstrap is None

    def _using_bootstrap(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._bootstrap is None else self._bootstrap.in_use()

    def _setting_up(self) -> contextlib.AbstractContextManager[None]:
        """Around a collective set-up call."""
        if not self._is_open:
            raise Error("this manager has been finalized", ErrorCode.INVALID_STATE)
        self._handle.check_process()
        return self._using_bootstrap()

    @contextlib.contextmanager
    def _refusing_on_all_ranks(self) -> Iterator[None]:
        """Around this rank's checks for a registration, in which its peers are waiting."""
        try:
            yield
        except Exception as error:
            code = error.code if isinstance(error, Error) else ErrorCode.INVALID_ARGUMENT
            self._handle.refuse_setup(code, str(error).encode(errors="replace"))

    def _swap_graph_pool(self, pool: GraphPool | None) -> GraphPool | None:
        outer, self._graph_pool = self._graph_pool, pool
        if self._is_open and os.getpid() == self._process:
            self._handle.set_graph_pool(pool._native if pool else None)
            if self._mem_pool is not None:
                self._mem_pool.graph_pool = pool
        return outer

    def _end_the_worker_if_failed(self) -> None:
        """After a trap, an engine gets CUDA's error and may wind down before the watcher runs."""
        if self._is_fatal and os.getpid() == self._process:
            try:
                self.check()
            except Error as error:
                end_the_worker(error)

    def _close(self) -> None:
        self._end_the_worker_if_failed()
        if self._watcher:
            self._watcher.stop()
        if self._mem_pool is not None:
            self._mem_pool.close()
        super()._close()
        if self._bootstrap is not None:
            self._bootstrap.close()
        self._bootstrap = self._watcher = None
        self._is_open = False
