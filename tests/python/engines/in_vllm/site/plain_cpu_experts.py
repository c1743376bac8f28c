"""Experts in plain PyTorch. Unlike vLLM's kernel for CPUs, they look ids up in the rank's map of
experts, as its kernels for GPUs do. They take no id of -1, and no row that is not finite."""

import torch
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts


class PlainExperts(CPUUnquantizedExperts):
    @property
    def expects_unquantized_inputs(self):
        return self.quant_config.quant_dtype is None

    def process_weights_after_loading(self, layer):
        """The weights stay unpacked."""

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **more):
        if more["a1q_scale"] is not None:
            hidden_states = hidden_states.float() * more["a1q_scale"]
        assert hidden_states.isfinite().all()
        assert (topk_ids >= 0).all()
        local_ids = topk_ids if expert_map is None else expert_map[topk_ids]
        output.zero_()
        for expert in range(len(w1)):
            rows, places = torch.where(local_ids == expert)
            gate, up = (hidden_states[rows] @ w1[expert].T).chunk(2, -1)
            results = (torch.nn.functional.silu(gate) * up) @ w2[expert].T
            if not more["apply_router_weight_on_input"]:
                results *= topk_weights[rows, places, None]
            output.index_add_(0, rows, results)


def in_place_of_vllms(backend):
    return [PlainExperts]
