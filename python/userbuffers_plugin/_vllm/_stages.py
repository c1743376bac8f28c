"""Sends the tensors between vLLM's pipeline stages, on CPUs.

There vLLM lets a communicator send a step's tensors in one blocking call, and the next stage
receives them before anything else in that step. So no request stays open between calls. The shapes
go first, over vLLM's own group, and so a stage waits for the one before it in vLLM and not in a
call of ours, whose time-out would end the worker.
"""

from typing import Any

import torch
from torch import Tensor

from userbuffers_plugin._carrier import Carrier
from userbuffers_plugin._vllm._communicator import WithCarrier, put_in_front


class _Stages(WithCarrier):
    """The names of the parameters are vLLM's, since its callers use them."""

    userbuffers_group: Any

    def send_tensor_dict(self, tensor_dict: dict[str, Any], dst: int) -> None:
        tensors = {key: one for key, one in tensor_dict.items() if isinstance(one, Tensor)}
        layouts = {key: (one.shape, one.dtype) for key, one in tensors.items()}
        self.userbuffers_group.send_object(
            ({**tensor_dict, **dict.fromkeys(tensors)}, layouts), dst
        )
        if tensors:
            self.userbuffers_carrier.send(list(tensors.values()), dst)

    def recv_tensor_dict(self, src: int) -> dict[str, Any]:
        others, layouts = self.userbuffers_group.recv_object(src)
        tensors = {key: torch.empty(shape, dtype=dtype) for key, (shape, dtype) in layouts.items()}
        if tensors:
            self.userbuffers_carrier.receive_into(list(tensors.values()), src)
        return {**others, **tensors}


def take_over_stages(group: Any, carrier: Carrier) -> None:
    group.device_communicator.userbuffers_group = group
    put_in_front(group.device_communicator, carrier, _Stages)
    group.use_cpu_custom_send_recv = True
    carrier.announce("the tensors between pipeline stages")
