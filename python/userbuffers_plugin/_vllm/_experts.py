"""Gives vLLM's expert layers our dispatch and combine, in place of gathering all tokens.

Each layer has an object whose `prepare` brings tokens to the experts, and whose `finalize` brings
the results back. We take over there, since the communicator's own `dispatch` is not told how many
experts the layer has.
"""

import abc
import functools
import sys
from typing import Any

import torch
from torch import Tensor

from userbuffers_plugin._carrier import Carrier
from userbuffers_plugin._patching import find, override_methods, wrap
from userbuffers_plugin._vllm import _hooks
from userbuffers_plugin._vllm._communicator import WithCarrier, put_in_front

# This model runs its exchange on a stream of its own, beside its other collectives.
_OVERLAPPING_MODEL = "vllm.models.nemotron_shortcut.nvidia.moe.runner"


class _Exchange(abc.ABC):  # vLLM's class is an ABC, and an object cannot change its layout.
    """A base class ahead of vLLM's gathering exchange, which gets each declined call. The names of
    the parameters are vLLM's, since its callers use them."""

    userbuffers_objection: str | None
    """Why every call of this layer is declined."""
    _userbuffers_open: tuple[Carrier, Tensor, Tensor, int] | None = None
    """From a `prepare` that we carried until its `finalize`: the carrier, the routing, this rank's
    ids and the number of experts."""

    @property
    def _vllm(self) -> Any:
        return super()

    def prepare(
        self,
        a1: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        num_experts: int,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        quant_config: Any,
        defer_input_quant: bool = False,
    ) -> Any:
        carrier = _hooks.current_carrier(_hooks.EXPERT_GROUP)
        objection = self._why_declined(topk_ids, num_experts, expert_map)
        if carrier is not None and objection is not None:
            carrier.decline(objection)
        if carrier is None or objection is not None:
            self._userbuffers_open = None
            return self._vllm.prepare(
                *(a1, topk_weights, topk_ids, num_experts, expert_map),
                *(apply_router_weight_on_input, quant_config, defer_input_quant),
            )

        if apply_router_weight_on_input:
            if topk_ids.shape[1] != 1:
                raise ValueError(
                    "a token can be weighted before its expert only if it has just one"
                )
            a1 = a1 * topk_weights.to(a1.dtype)
        tokens, own_scales, scale = find(_hooks.QUANTIZE)(a1, quant_config, defer_input_quant)
        # All ranks know these counts, so they agree on the capacity without a further call.
        counts = find(_hooks.FORWARD_CONTEXT)().dp_metadata.get_chunk_sizes_across_dp_rank()
        (rows, weights, *scales), ids, routing = carrier.dispatch(
            [tokens, topk_weights, *(own_scales or [])], topk_ids, num_experts, max(1, *counts)
        )
        self._userbuffers_open = carrier, routing, topk_ids, num_experts
        if scales:
            scale = find(_hooks.LAY_OUT_SCALES)(scales, quant_config)
        return rows, scale, None, ids, weights

    def allocate_fused_expert_output(self, *arguments: Any, **keywords: Any) -> Any:
        """vLLM's would take memory for NCCL's reduce-scatter."""
        if self._userbuffers_open is not None:
            return None
        return self._vllm.allocate_fused_expert_output(*arguments, **keywords)

    def finalize(
        self,
        output: Tensor,
        fused_expert_output: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        apply_router_weight_on_input: bool,
        weight_and_reduce_impl: Any,
    ) -> None:
        results = fused_expert_output, topk_weights, topk_ids, apply_router_weight_on_input
        if self._userbuffers_open is None:
            self._vllm.finalize(output, *results, weight_and_reduce_impl)
            return
        carrier, routing, own_ids, experts = self._userbuffers_open
        self._userbuffers_open = None
        if isinstance(weight_and_reduce_impl, find(_hooks.SUM_LEFT_TO_EXCHANGE)):
            weight_and_reduce_impl = find(_hooks.WEIGHTED_SUM)()
        rows = weight_and_reduce_impl.apply(None, *results)
        carrier.combine_into(output, rows, routing, own_ids, experts)

    def _why_declined(self, ids: Tensor, experts: int, expert_map: Tensor | None) -> str | None:
        """The answer depends on no token, so all ranks decide alike."""
        if self.userbuffers_objection is not None:
            return self.userbuffers_objection
        if getattr(self, "_lora_context", None) is not None:
            return "experts with LoRA"
        if expert_map is None or len(expert_map) != experts:
            return "experts that every rank holds"
        if ids.dtype not in (torch.int32, torch.int64):
            return f"expert ids of {ids.dtype}"
        return None


def take_over_experts(communicator: Any, carrier: Carrier) -> None:
    put_in_front(communicator, carrier, WithCarrier)
    _wrap_hooks()
    carrier.announce("the dispatches and combines of expert parallelism")


@functools.cache
def _wrap_hooks() -> None:
    wrap(_hooks.SET_UP_EXCHANGE, _set_up)


def _set_up(original: Any, exchange: Any, /, fused_experts: Any) -> None:
    """vLLM calls this when it has chosen a layer's exchange and its kernels."""
    original(exchange, fused_experts)
    carrier = _hooks.current_carrier(_hooks.EXPERT_GROUP)
    if carrier is None:
        return
    exchange.userbuffers_objection = _objection_to(fused_experts, carrier.manager.world_size)
    if not isinstance(exchange, _Exchange):
        override_methods(exchange, _Exchange)


def _objection_to(kernels: Any, ranks: int) -> str | None:
    layer, quantization = kernels.moe_config, kernels.quant_config
    if layer.ep_size != ranks or layer.dp_size * layer.sp_size != ranks:
        return "tokens that several ranks hold"
    if _OVERLAPPING_MODEL in sys.modules:
        return "a model that overlaps its exchange with other layers"
    # Some of these take a token's ids for those of their own rank's experts.
    if type(kernels).__module__.rpartition(".")[2].startswith(("cpu_", "zentorch_")):
        return "vLLM's expert kernels for CPUs"
    is_quantized = quantization.quant_dtype is not None and not kernels.expects_unquantized_inputs
    if is_quantized and not (quantization.per_act_token_quant or quantization.block_shape):
        return "tokens that are not quantised by row or by block"
    return None
