"""Puts a carrier in front of one of SGLang's groups, on CUDA or on CPUs.

Taking the place of SGLang's custom all-reduce would not do. SGLang makes none in its deterministic
mode or on CPUs, and some of its settings send calls elsewhere first.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from userbuffers_plugin._carrier import Carrier, joined
from userbuffers_plugin._patching import override_methods
from userbuffers_plugin._sglang import _operators


class _InFront:
    """A base class ahead of SGLang's own, which gets each declined call. The names of the methods
    and parameters are SGLang's, since its callers use them."""

    userbuffers_carrier: Carrier
    unique_name: str
    world_size: int

    @property
    def _sglang(self) -> Any:
        return super()

    # Layers call these methods, perhaps under the compiler.

    def all_reduce(self, input_: Tensor) -> Any:
        return _operators.ALL_REDUCE(input_, self.unique_name)

    def all_gather(
        self, input_: Tensor, dim: int = -1, output_tensor_list: list[Tensor] | None = None
    ) -> Tensor | None:
        parts = input_.new_empty((self.world_size, *input_.shape))
        self.all_gather_into_tensor(parts, input_[None])
        if output_tensor_list is None:
            return joined(parts, dim)
        for output, part in zip(output_tensor_list, parts, strict=True):
            output.copy_(part)
        return None

    def all_gather_into_tensor(self, output: Tensor, input: Tensor) -> None:
        _operators.ALL_GATHER(output, input, self.unique_name)

    def reduce_scatter_tensor(self, output: Tensor, input: Tensor) -> None:
        _operators.REDUCE_SCATTER(output, input, self.unique_name)

    # Operators, ours and SGLang's, call these methods when they run.

    def userbuffers_all_reduce(self, input: Tensor) -> Tensor:
        if self.userbuffers_carrier.takes(input, to_sum=True):
            return self.userbuffers_carrier.all_reduce(input)
        total = input.clone()
        self._sglang._all_reduce_in_place(total)
        return total

    def _all_reduce_in_place(self, input_: Tensor) -> None:
        if self.userbuffers_carrier.takes(input_, to_sum=True):
            self.userbuffers_carrier.all_reduce_into(input_, input_)
        else:
            self._sglang._all_reduce_in_place(input_)

    def _all_gather_into_tensor(self, output: Tensor, input: Tensor) -> None:
        if self.userbuffers_carrier.takes(input, to_sum=False):
            self.userbuffers_carrier.all_gather_into(output, input)
        else:
            self._sglang._all_gather_into_tensor(output, input)

    def _reduce_scatter_tensor(self, output: Tensor, input: Tensor) -> Tensor:
        if self.userbuffers_carrier.takes(input, to_sum=True):
            self.userbuffers_carrier.reduce_scatter_into(output, input)
        else:
            self._sglang._reduce_scatter_tensor(output, input)
        return output

    @contextlib.contextmanager
    def graph_capture(self, *arguments: Any, **keywords: Any) -> Iterator[Any]:
        """All ranks capture each set of graphs inside this, also when they capture anew later."""
        # A registration would keep the memory of graphs that SGLang has dropped.
        self.userbuffers_carrier.forget_graph_inputs()
        with self._sglang.graph_capture(*arguments, **keywords) as context:
            yield context
        self.userbuffers_carrier.register_graph_inputs()

    def destroy(self) -> None:
        self.userbuffers_carrier.close()
        self._sglang.destroy()


def put_in_front(group: Any, carrier: Carrier) -> None:
    group.userbuffers_carrier = carrier
    override_methods(group, _InFront)
    _operators.groups[group.unique_name] = group
