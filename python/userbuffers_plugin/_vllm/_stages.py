"""Sends the tensors between vLLM's pipeline stages.

vLLM still passes each step's dictionary, in which a `_Layout` stands for every tensor of ours. So a
stage waits for the one before it in vLLM, and not in a call of ours, whose time-out would end the
worker.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from userbuffers_plugin._carrier import Carrier
from userbuffers_plugin._patching import override_methods
from userbuffers_plugin._vllm._communicator import WithCarrier, put_in_front


@dataclass
class _Layout:
    shape: torch.Size
    dtype: torch.dtype


class _Sent:
    """What vLLM calls a handle, for a send on a stream of its own."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._event = stream.record_event()

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> None:
        self._event.wait()


class _Stages:
    """A base class ahead of that of vLLM's group. The names of the parameters are vLLM's. Each rank
    sends whole tensors, so the options that slice them over tensor-parallel ranks have no use."""

    device: torch.device
    device_communicator: WithCarrier
    rank_in_group: int
    world_size: int
    userbuffers_stream: torch.cuda.Stream | None

    @property
    def _vllm(self) -> Any:
        return super()

    def isend_tensor_dict(
        self, tensor_dict: dict[str, Any], dst: int | None = None, *_: Any, **__: Any
    ) -> list[Any]:
        carrier = self.device_communicator.userbuffers_carrier
        dst = (self.rank_in_group + 1) % self.world_size if dst is None else dst
        ours = {
            key: one
            for key, one in tensor_dict.items()
            if isinstance(one, Tensor) and carrier.takes(one, to_sum=False)
        }
        layouts = {key: _Layout(one.shape, one.dtype) for key, one in ours.items()}
        handles: list[Any] = self._vllm.isend_tensor_dict({**tensor_dict, **layouts}, dst)
        if self.userbuffers_stream is None:
            while handles:
                handles.pop().wait()
            if ours:
                carrier.send([*ours.values()], dst)
        elif ours:
            # vLLM keeps this very list until all of its handles have completed.
            handles.append(_send_beside(self.userbuffers_stream, carrier, [*ours.values()], dst))
        return handles

    def irecv_tensor_dict(self, src: int | None = None, *_: Any, **__: Any) -> tuple[Any, Any, Any]:
        src = (self.rank_in_group - 1) % self.world_size if src is None else src
        received, handles, last_steps = self._vllm.irecv_tensor_dict(src)
        ours = {
            key: torch.empty(one.shape, dtype=one.dtype, device=self.device)
            for key, one in received.items()
            if isinstance(one, _Layout)
        }
        if ours:
            self.device_communicator.userbuffers_carrier.receive_into([*ours.values()], src)
        return {**received, **ours}, handles, last_steps


def _send_beside(
    stream: torch.cuda.Stream, carrier: Carrier, tensors: list[Tensor], peer: int
) -> _Sent:
    """On a GPU, the stage goes on to a broadcast for which the last stage may be waiting. So the
    send must not hold up the stage's stream."""
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        carrier.send(tensors, peer)
    for one in tensors:
        one.record_stream(stream)
    return _Sent(stream)


def take_over_stages(group: Any, carrier: Carrier) -> None:
    put_in_front(group.device_communicator, carrier, WithCarrier)
    override_methods(group, _Stages)
    is_on_gpu = group.device.type == "cuda"
    group.userbuffers_stream = torch.cuda.Stream(group.device) if is_on_gpu else None
    group.use_cpu_custom_send_recv = False  # That path takes nothing but tensors.
    carrier.announce("the tensors between pipeline stages")
