"""The methods that c10d calls, under the names that PyTorch gives them from 2.13 on."""

import contextlib
import datetime
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from userbuffers._c10d import NAME, collectives
from userbuffers._c10d.collectives import Job, Tensors, one_after_another
from userbuffers._c10d.errors import refuse
from userbuffers._c10d.member import Member
from userbuffers._c10d.work import JointWork
from userbuffers._group import Group

Result = dist.Work | None
"""A synchronous call gives no work, as under NCCL."""

_UNPROFILED = contextlib.nullcontext()


def _only(name: str, items: Sequence[Any]) -> Any:
    if len(items) != 1:
        refuse(f"{name} has {len(items)} entries, but a rank has one device and passes one")
    return items[0]


def _pairs(outputs: Sequence[Any], inputs: Tensors) -> list[tuple[Any, Tensor]]:
    if len(outputs) != len(inputs):
        refuse(f"there are {len(outputs)} outputs for {len(inputs)} inputs")
    return list(zip(outputs, inputs, strict=True))


def _flattened(lists: Sequence[Tensors]) -> list[Tensor]:
    return [tensor for tensors in lists for tensor in tensors]


def _profiled(title: str, tensors: Tensors) -> contextlib.AbstractContextManager[Any]:
    """A range for PyTorch's profiler, named as those of gloo and NCCL are."""
    if not torch.autograd.profiler._is_profiler_enabled:
        return _UNPROFILED
    return torch._C._profiler._RecordFunctionFast(f"{NAME}:{title}", list(tensors))


class Methods:
    member: Member
    _calls = 0
    _coalesced: list[dist.Work] | None = None

    def _call(
        self, title: str, opts: Any, outputs: Tensors, inputs: Tensors, plan: Callable[[Group], Job]
    ) -> Result:
        tensors = inputs or outputs
        if not tensors:
            refuse("the call has no tensor")
        self._calls += 1
        with _profiled(title, tensors):
            queue = self.member.queue_for(tensors[0])
            try:
                job = plan(queue.group)
            except Exception as error:
                self.member.count_refusal(error)
                raise
            if opts.asyncOp:
                return self._noted(queue.start(job, outputs, inputs), outputs)
            queue.run(job)
        return self._work_of_blocking_call()

    def _work_of_blocking_call(self) -> Result:
        return None

    def _noted(self, work: dist.Work, outputs: Tensors) -> dist.Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def allreduce(self, tensors: Tensors, opts: Any) -> Result:
        def plan(group: Group) -> Job:
            return collectives.all_reduce(group, _only("tensors", tensors), opts.reduceOp)

        return self._call("all_reduce", opts, tensors, (), plan)

    def allreduce_sparse(self, tensors: Tensors, opts: Any) -> Result:
        return self.allreduce(tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Result:
        def plan(group: Group) -> Job:
            return collectives.all_reduce_coalesced(group, tensors, opts.reduceOp)

        return self._call("all_reduce", opts, tensors, (), plan)

    def reduce(self, tensors: Tensors, opts: Any) -> Result:
        def plan(group: Group) -> Job:
            tensor = _only("tensors", tensors)
            return collectives.reduce(group, tensor, opts.rootRank, opts.reduceOp)

        return self._call("reduce", opts, tensors, (), plan)

    def broadcast(self, tensors: Tensors, opts: Any) -> Result:
        def plan(group: Group) -> Job:
            return collectives.broadcast(group, _only("tensors", tensors), opts.rootRank)

        return self._call("broadcast", opts, tensors, (), plan)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Result:
        def plan(group: Group) -> Job:
            return collectives.all_gather(group, _only("outputs", outputs), _only("inputs", inputs))

        return self._call("all_gather", opts, _flattened(outputs), inputs, plan)

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Result:
        """`outputs` has a list for each rank."""

        def plan(group: Group) -> Job:
            by_rank = [[output for output, _ in _pairs(of_rank, inputs)] for of_rank in outputs]
            pairs = _pairs(list(zip(*by_rank, strict=True)), inputs)
            return one_after_another([collectives.all_gather(group, *pair) for pair in pairs])

        return self._call("all_gather", opts, _flattened(outputs), inputs, plan)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Result:
        return self._call(
            "all_gather",
            opts,
            [output],
            [input],
            lambda on: collectives.all_gather_single(on, output, input),
        )

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Result:
        def plan(group: Group) -> Job:
            jobs = [collectives.all_gather_single(group, *pair) for pair in _pairs(outputs, inputs)]
            return one_after_another(jobs)

        return self._call("all_gather", opts, outputs, inputs, plan)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Result:
        parts = _flattened(outputs)

        def plan(group: Group) -> Job:
            return collectives.gather(group, parts, _only("inputs", inputs), opts.rootRank)

        return self._call("gather", opts, parts, inputs, plan)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Result:
        root = opts.rootRank
        outputs = [output] if self.member.rank == root else []
        return self._call(
            "gather", opts, outputs, [input], lambda on: collectives.gather(on, output, input, root)
        )

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Result:
        parts = _flattened(inputs)

        def plan(group: Group) -> Job:
            return collectives.scatter(group, _only("outputs", outputs), parts, opts.rootRank)

        return self._call("scatter", opts, outputs, parts, plan)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Result:
        def plan(group: Group) -> Job:
            output, parts = _only("outputs", outputs), _only("inputs", inputs)
            return collectives.reduce_scatter(group, output, parts, opts.reduceOp)

        return self._call("reduce_scatter", opts, outputs, _flattened(inputs), plan)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Result:
        def plan(group: Group) -> Job:
            return collectives.reduce_scatter_single(group, output, input, opts.reduceOp)

        return self._call("reduce_scatter", opts, [output], [input], plan)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> Result:
        def plan(group: Group) -> Job:
            pairs, op = _pairs(outputs, inputs), opts.reduceOp
            jobs = [collectives.reduce_scatter_single(group, *pair, op) for pair in pairs]
            return one_after_another(jobs)

        return self._call("reduce_scatter", opts, outputs, inputs, plan)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any,
    ) -> Result:
        def plan(group: Group) -> Job:
            return collectives.all_to_all_single(group, output, input, output_rows, input_rows)

        return self._call("all_to_all", opts, [output], [input], plan)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Result:
        return self._call(
            "all_to_all",
            opts,
            outputs,
            inputs,
            lambda on: collectives.all_to_all(on, outputs, inputs),
        )

    def barrier(self, opts: Any) -> Result:
        with _profiled("barrier", ()):
            job = self.member.barrier(opts.timeout)
            if opts.asyncOp:
                return self._noted(self.member.host.start(job, []), [])
            self.member.host.run(job)
        return self._work_of_blocking_call()

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Every barrier names a rank that is late."""
        self.member.host.run(self.member.barrier(opts.timeout))

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Result:  # noqa: N803 (c10d's name)
        with _profiled("send", tensors):
            return self._noted(self.member.send(_only("tensors", tensors), dstRank, tag), tensors)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Result:  # noqa: N803
        with _profiled("recv", tensors):
            work = self.member.receive(_only("tensors", tensors), srcRank, tag)
            return self._noted(work, tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Result:
        with _profiled("recvAnySource", tensors):
            return self._noted(
                self.member.receive_from_any(_only("tensors", tensors), tag), tensors
            )

    def start_coalescing(self) -> None:
        self._coalesced = []
        self.member.gpu_messages.expect_batch()

    def end_coalescing(self) -> Result:
        works, self._coalesced = self._coalesced or [], None
        self.member.gpu_messages.launch_batch()
        return JointWork(works)

    def getBackendName(self) -> str:  # noqa: N802 (c10d's name)
        return NAME

    @property
    def supports_splitting(self) -> bool:
        return True

    def eager_connect_single_device(self, device: torch.device) -> None:
        if device.type == "cuda":
            self.member.hold_heap_on(device)

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0."""

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self.member.set_timeout(timeout)

    _set_default_timeout = set_timeout

    def abort(self) -> None:
        self.member.abort()

    def shutdown(self) -> None:
        self.member.end()

    def _member_of_split(
        self, store: Any, ranks: Sequence[int], timeout: datetime.timedelta
    ) -> Member | None:
        if self.member.rank not in ranks:
            return None
        return Member(store, ranks.index(self.member.rank), len(ranks), timeout, list(ranks))
