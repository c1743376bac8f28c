"""Puts a carrier in front of one of vLLM's device communicators, for CUDA or for CPUs."""

from typing import Any

from torch import Tensor

from userbuffers_plugin._carrier import Carrier
from userbuffers_plugin._patching import override_methods
from userbuffers_plugin._vllm._sleep import follow_sleep_mode


class WithCarrier:
    """A base class ahead of vLLM's own, for a communicator whose carrier sleeps and ends
    with it."""

    userbuffers_carrier: Carrier

    @property
    def _vllm(self) -> Any:
        return super()

    def suspend(self) -> None:
        self.userbuffers_carrier.suspend()
        self._vllm.suspend()

    def resume(self) -> None:
        self._vllm.resume()
        self.userbuffers_carrier.resume()

    def checkpoint_prepare(self) -> None:
        """A checkpoint of the process cannot hold the mappings of its peers."""
        self.userbuffers_carrier.suspend()
        self._vllm.checkpoint_prepare()

    def checkpoint_restore(self) -> None:
        self._vllm.checkpoint_restore()
        self.userbuffers_carrier.resume()

    def destroy(self) -> None:
        self.userbuffers_carrier.close()
        self._vllm.destroy()


class Collectives(WithCarrier):
    """vLLM's own class gets each declined call. The names of the parameters are vLLM's, since its
    callers use them."""

    def all_reduce(self, input_: Tensor) -> Any:
        if self.userbuffers_carrier.takes(input_, to_sum=True):
            return self.userbuffers_carrier.all_reduce(input_)
        # On CPUs vLLM sums in place, which the operator that calls this must not do.
        return self._vllm.all_reduce(input_.clone() if input_.is_cpu else input_)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Any:
        if self.userbuffers_carrier.takes(input_, to_sum=False):
            return self.userbuffers_carrier.all_gather(input_, dim)
        return self._vllm.all_gather(input_, dim)

    def gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Any:
        if self.userbuffers_carrier.takes(input_, to_sum=False):
            return self.userbuffers_carrier.gather(input_, dst, dim)
        return self._vllm.gather(input_, dst, dim)

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Any:
        if self.userbuffers_carrier.takes(input_, to_sum=True):
            return self.userbuffers_carrier.reduce_scatter(input_, dim)
        return self._vllm.reduce_scatter(input_, dim)

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Any:
        carrier = self.userbuffers_carrier
        inputs = [input_] if isinstance(input_, Tensor) else input_
        if not all(carrier.takes(one, to_sum=False) for one in inputs):
            return self._vllm.all_gatherv(input_, dim, sizes)
        if sizes is None or _are_even(sizes):
            wholes = [carrier.all_gather(one, dim) for one in inputs]
        else:
            wholes = [carrier.all_gather_v(one, dim, sizes) for one in inputs]
        return wholes[0] if isinstance(input_, Tensor) else wholes

    def reduce_scatterv(self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Any:
        carrier = self.userbuffers_carrier
        if not carrier.takes(input_, to_sum=True):
            return self._vllm.reduce_scatterv(input_, dim, sizes)
        if sizes is None or _are_even(sizes):
            return carrier.reduce_scatter(input_, dim)
        return carrier.reduce_scatter_v(input_, dim, sizes)

    def custom_all_gather(self, input_: Tensor) -> Tensor | None:
        """After None, the caller goes on to `all_gather`."""
        carrier = self.userbuffers_carrier
        return carrier.all_gather(input_, 0) if carrier.takes(input_, to_sum=False) else None

    def custom_reduce_scatter(self, input_: Tensor) -> Tensor | None:
        carrier = self.userbuffers_carrier
        return carrier.reduce_scatter(input_, 0) if carrier.takes(input_, to_sum=True) else None


def _are_even(sizes: list[int]) -> bool:
    return len(set(sizes)) == 1


def put_in_front(communicator: Any, carrier: Carrier, methods: type[WithCarrier]) -> None:
    communicator.userbuffers_carrier = carrier
    override_methods(communicator, methods)
    follow_sleep_mode()
