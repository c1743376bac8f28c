"""The collectives of one group of an engine, with the shapes and strides that engines expect."""

import atexit
import logging
import os
from collections.abc import Callable

import torch
from torch import Tensor

import userbuffers
from userbuffers.engines import _is_summable
from userbuffers_plugin._counts import Counts

_ops = torch.ops.userbuffers

# In the order in which the engine made its groups, which is the same on every rank.
_open_carriers: "list[Carrier]" = []


class Carrier:
    """Runs an engine's collectives on a manager, and counts them. A call changes no tensor other
    than its `output`.

    Ask `takes` before each plain collective. The answer depends on no size, stride or address, so
    all ranks decide alike, and a row takes the same path in every batch.
    """

    def __init__(
        self, manager: userbuffers.UserBuffersManager, logger: logging.Logger, scope: str = ""
    ) -> None:
        self.manager = manager
        self.counts = Counts()
        self._name = manager.name
        self._ranks = manager.world_size
        self._logger = logger
        self._scope = scope
        self._process = os.getpid()
        self._graph_inputs: userbuffers.Registration | None = None
        self.is_open = True
        _open_carriers.append(self)
        atexit.register(self.close)

    def announce(self, what: str) -> None:
        """Logs the one line that says what the plug-in has taken over."""
        if self.manager.rank == 0:
            self._logger.info(
                "userbuffers %s carries %s: %d ranks on %s, %.1f MiB each",
                userbuffers.__version__,
                what,
                self._ranks,
                self.manager.device.type,
                self.manager.usage().overhead / 2**20,
            )

    def decline(self, reason: str) -> None:
        self.counts.declined[reason] += 1

    def takes(self, input: Tensor, *, to_sum: bool) -> bool:
        """If it does not, it counts the call as declined."""
        if input.device != self.manager.device:
            self.decline(f"a tensor on {input.device.type}")
        elif to_sum and not _is_summable(input):
            self.decline(f"a sum of {input.dtype}")
        else:
            return self.is_open
        return False

    def all_reduce(self, input: Tensor) -> Tensor:
        self.counts.carried += 1
        total: Tensor = _ops.all_reduce(input, group_name=self._name)
        # Engines tell the compiler of the strides of `empty_like`, and its code relies on them.
        return total if input.is_contiguous() else torch.empty_like(input).copy_(total)

    def all_reduce_into(self, output: Tensor, input: Tensor) -> None:
        """`output` may be the input."""
        self._run_into(_ops.all_reduce_out, output, input)

    def all_gather_into(self, output: Tensor, input: Tensor) -> None:
        """As with NCCL, only the numbers of elements must fit, whatever the shapes."""
        self._run_into(_ops.all_gather_out, output, input)

    def reduce_scatter_into(self, output: Tensor, input: Tensor) -> None:
        """As with NCCL, only the numbers of elements must fit, whatever the shapes."""
        self._run_into(_ops.reduce_scatter_out, output, input)

    def all_gather(self, input: Tensor, dim: int) -> Tensor:
        self.counts.carried += 1
        return joined(_ops.all_gather(input[None], self._ranks, group_name=self._name), dim)

    def gather(self, input: Tensor, root: int, dim: int) -> Tensor | None:
        """None on the ranks other than the root."""
        self.counts.carried += 1
        parts = _ops.gather(input[None], self._ranks, root, group_name=self._name)
        return joined(parts, dim) if self.manager.rank == root else None

    def reduce_scatter(self, input: Tensor, dim: int) -> Tensor:
        self.counts.carried += 1
        part: Tensor = _ops.reduce_scatter(
            input.movedim(dim, 0), self._ranks, group_name=self._name
        )
        return part.movedim(0, dim).contiguous()

    def all_gather_v(self, input: Tensor, dim: int, sizes: list[int]) -> Tensor:
        """Rank `i` gives `sizes[i]` along `dim`."""
        self.counts.carried += 1
        whole: Tensor = _ops.all_gather_v(input.movedim(dim, 0), sizes, group_name=self._name)
        return whole.movedim(0, dim).contiguous()

    def reduce_scatter_v(self, input: Tensor, dim: int, sizes: list[int]) -> Tensor:
        """Rank `i` gets `sizes[i]` along `dim`."""
        self.counts.carried += 1
        part: Tensor = _ops.reduce_scatter_v(
            input.movedim(dim, 0), sizes, self.manager.rank, group_name=self._name
        )
        return part.movedim(0, dim).contiguous()

    def dispatch(
        self, payloads: list[Tensor], ids: Tensor, experts: int, capacity: int
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """The received payloads, their ids, and the routing for `combine_into`.

        An engine's kernels may read every row, and need not know the id -1. So a row that no token
        landed in is a token of zeros, whose ids start at the next rank's experts.
        """
        self.counts.carried += 1
        rows, top_k = self._ranks * capacity, ids.shape[1]
        received = [one.new_zeros(rows, *one.shape[1:]) for one in payloads]
        received_ids = ids.new_empty(rows, top_k)
        routing_size = self.manager.routing_size(experts, capacity, top_k)
        routing = ids.new_empty(routing_size, dtype=torch.int64)
        _ops.dispatch_out(
            payloads, ids, received, received_ids, routing, experts, group_name=self._name
        )
        first = self.manager.owned_rows(experts).stop
        spare_ids = torch.arange(first, first + top_k, dtype=ids.dtype, device=ids.device) % experts
        is_spare = (received_ids < 0).all(1, keepdim=True)
        return received, torch.where(is_spare, spare_ids, received_ids), routing

    def combine_into(
        self, output: Tensor, rows: Tensor, routing: Tensor, ids: Tensor, experts: int
    ) -> None:
        """`ids` are those that this rank gave to `dispatch`, on the same stream. `output` must be
        contiguous."""
        self.counts.carried += 1
        _ops.combine_out(rows, output, routing, ids, experts, group_name=self._name)

    def send(self, inputs: list[Tensor], peer: int) -> None:
        """It ends only once `peer` has received them all."""
        self.counts.carried += 1
        _ops.send_recv(inputs, [peer] * len(inputs), [], [], group_name=self._name)

    def receive_into(self, outputs: list[Tensor], peer: int) -> None:
        """The outputs must be contiguous."""
        self.counts.carried += 1
        _ops.send_recv([], [], outputs, [peer] * len(outputs), group_name=self._name)

    def all_reduce_rms_norm(
        self,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        epsilon: float,
        one_plus_weight: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The normed rows and the new residual."""
        self._count_fused()
        results: tuple[Tensor, Tensor] = _ops.all_reduce_rms_norm(
            input, weight, epsilon, residual, one_plus_weight=one_plus_weight, group_name=self._name
        )
        return results

    def all_reduce_rms_norm_fp8(
        self,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        epsilon: float,
        scale: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The FP8 rows as a matrix, their scales and the new residual. With a static `scale` there
        are no scales, and without one each row gets its own."""
        self._count_fused()
        kind = "fp8_per_token" if scale is None else "fp8_static"
        codes, scales, new_residual = _ops.all_reduce_rms_norm_quantize(
            input, weight, epsilon, kind, residual, global_scale=scale, group_name=self._name
        )
        return codes.flatten(0, -2), scales, new_residual

    def register_graph_inputs(self) -> None:
        """Collective. Call it once the engine has captured the graphs that it will keep."""
        self.forget_graph_inputs()
        try:
            self._graph_inputs = self.manager.register_graph_inputs()
        except userbuffers.Error as error:
            self.manager.check()
            self._logger.warning("userbuffers stages the large inputs of CUDA graphs: %s", error)

    def forget_graph_inputs(self) -> None:
        if self._graph_inputs is not None:
            self._graph_inputs.close()
            self._graph_inputs = None

    def suspend(self) -> None:
        """Gives the memory back until `resume`. Both are collective, and a repeat does nothing."""
        if not self.is_open:
            return
        try:
            self.manager.suspend()
        except userbuffers.Error as error:
            if error.code != userbuffers.ErrorCode.UNSUPPORTED:
                raise
            if self.manager.rank == 0:
                self._logger.warning("userbuffers%s keeps its memory: %s", self._scope, error)

    def resume(self) -> None:
        if self.is_open:
            self.manager.resume()

    def close(self) -> None:
        """Local. Logs the counts, and gives the memory back."""
        if not self.is_open or os.getpid() != self._process:
            return
        self.is_open = False
        _open_carriers.remove(self)
        atexit.unregister(self.close)
        if self.manager.rank == 0:
            self._logger.info("userbuffers%s %s", self._scope, self.counts)
        self.forget_graph_inputs()
        userbuffers.finalize(self._name)

    def _run_into(self, operator: Callable[..., None], output: Tensor, input: Tensor) -> None:
        self.counts.carried += 1
        dense = output if output.is_contiguous() else output.new_empty(output.shape)
        operator(input.reshape(-1), dense.view(-1), group_name=self._name)
        if dense is not output:
            output.copy_(dense)

    def _count_fused(self) -> None:
        self.counts.carried += 1
        self.counts.fused += 1


def suspend_all() -> None:
    """Suspends every carrier of this worker. All workers must call it."""
    _on_every_carrier(Carrier.suspend)


def resume_all() -> None:
    _on_every_carrier(Carrier.resume)


def _on_every_carrier(call: Callable[[Carrier], None]) -> None:
    """An error waits until the end, since the next group has workers that did not get it."""
    errors = []
    for carrier in _open_carriers:
        try:
            call(carrier)
        except userbuffers.Error as error:
            errors.append(error)
    if errors:
        raise errors[0]


def joined(parts: Tensor, dim: int) -> Tensor:
    """The same as `torch.cat(list(parts), dim)`, without a copy where `dim` is the first."""
    dim %= parts.dim() - 1
    return parts.movedim(0, dim).flatten(dim, dim + 1).contiguous()
