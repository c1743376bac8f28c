"""vLLM's expert layer, split by expert over data-parallel ranks, against the unsplit layer."""

import contextlib

import pytest
import torch
import torch.distributed as dist

HIDDEN, INNER = 64, 32


@pytest.fixture
def split_by_expert(vllm_world, monkeypatch):
    """Makes vLLM's groups for the given settings, and returns its configuration."""
    from plain_cpu_experts import in_place_of_vllms
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.fused_moe.oracle import unquantized

    def make(has_plain_experts=True, **settings):
        if has_plain_experts:
            monkeypatch.setattr(unquantized, "backend_to_kernel_cls", in_place_of_vllms)
        config = VllmConfig()
        settings = {
            "data_parallel_size": dist.get_world_size(),
            "data_parallel_rank": dist.get_rank(),
            "enable_expert_parallel": True,
            **settings,
        }
        for name, value in settings.items():
            setattr(config.parallel_config, name, value)
        stack.enter_context(set_current_vllm_config(config))
        vllm_world.destroy_model_parallel()
        vllm_world.initialize_model_parallel(1)
        return config

    with contextlib.ExitStack() as stack:
        yield make
        vllm_world.destroy_model_parallel()


@pytest.fixture
def our_counts():
    from vllm.v1.worker.worker_base import WorkerBase

    return lambda: WorkerBase.userbuffers_counts(None)


class Layer:
    def __init__(self, config, experts, top_k, **options):
        from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

        self.config, self.experts, self.top_k = config, experts, top_k
        self.weights_inputs = options.get("apply_router_weight_on_input", False)
        self.random = torch.Generator().manual_seed(experts)
        self.first = torch.randn(experts, 2 * INNER, HIDDEN, generator=self.random) / 8
        self.second = torch.randn(experts, HIDDEN, INNER, generator=self.random) / 8
        self.vllm = FusedMoEFactory(
            experts, top_k, HIDDEN, INNER, renormalize=False, prefix="layers.0.experts", **options
        )
        routed = self.vllm.routed_experts
        own = routed.expert_map >= 0
        assert 0 < own.sum() < experts
        routed.w13_weight.data.copy_(self.first[own])
        routed.w2_weight.data.copy_(self.second[own])
        routed.quant_method.process_weights_after_loading(routed)

    def quantize_tokens(self, **scheme):
        """From now on, tokens travel as FP8. The weights stay as they are."""
        from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig

        method = self.vllm.routed_experts.quant_method
        old = method.moe_kernel
        quantization = FusedMoEQuantConfig.make(torch.float8_e4m3fn, **scheme)
        kernels = type(old.fused_experts)(old.moe_config, quantization)
        method.moe_kernel = type(old)(old.prepare_finalize, kernels)

    def batches(self, counts):
        """Each rank's tokens and the router's logits."""
        shapes = [((count, HIDDEN), (count, self.experts)) for count in counts]
        return [[torch.randn(one, generator=self.random) for one in pair] for pair in shapes]

    def split(self, batches):
        from vllm.forward_context import set_forward_context

        tokens, logits = batches[dist.get_rank()]
        counts = torch.tensor([len(one) for one, _ in batches])
        with set_forward_context(
            None, self.config, num_tokens=len(tokens), num_tokens_across_dp=counts
        ):
            return self.vllm(tokens.clone(), logits)

    def unsplit(self, batches):
        tokens, logits = batches[dist.get_rank()]
        weights, ids = logits.softmax(-1).topk(self.top_k)
        if self.weights_inputs:
            tokens, weights = tokens * weights, torch.ones_like(weights)
        gate, up = torch.einsum("tkih,th->tki", self.first[ids], tokens).chunk(2, -1)
        inner = torch.nn.functional.silu(gate) * up
        return torch.einsum("tkhi,tki,tk->th", self.second[ids], inner, weights)


@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (5, 4)])
def test_the_split_layer_gives_the_unsplit_result(split_by_expert, our_counts, experts, top_k):
    layer = Layer(split_by_expert(), experts, top_k)
    for counts in ([4, 4], [1, 37], [300, 2], [0, 5]):
        batches = layer.batches(counts)
        torch.testing.assert_close(layer.split(batches), layer.unsplit(batches))
    assert our_counts() == {"carried": 8, "fused": 0, "declined": {}}


def test_all_tokens_may_go_to_one_expert_and_be_weighted_before_it(split_by_expert, our_counts):
    layer = Layer(split_by_expert(), 8, 1, apply_router_weight_on_input=True)
    batches = layer.batches([9, 6])
    for _, logits in batches:
        logits[:, 6] = logits.amax(1) + 1
    torch.testing.assert_close(layer.split(batches), layer.unsplit(batches))
    assert our_counts()["carried"] == 2


def test_fp8_tokens_travel_with_their_scales(split_by_expert, our_counts):
    from vllm._custom_ops import scaled_fp8_quant

    layer = Layer(split_by_expert(), 8, 2)
    layer.quantize_tokens(per_act_token_quant=True)
    batches, rounded = layer.batches([3, 20]), []
    for tokens, logits in batches:
        codes, scales = scaled_fp8_quant(tokens, use_per_token_if_dynamic=True)
        rounded.append((codes.float() * scales, logits))
    torch.testing.assert_close(layer.split(batches), layer.unsplit(rounded))
    assert our_counts() == {"carried": 2, "fused": 0, "declined": {}}


def test_the_exchange_takes_no_memory_after_the_groups_are_made(split_by_expert, vllm_world):
    config = split_by_expert()
    manager = vllm_world.get_ep_group().device_communicator.userbuffers_carrier.manager
    before = manager.usage()
    layer = Layer(config, 8, 2)
    layer.split(layer.batches([2000, 1500]))
    assert (manager.usage().overhead, manager.usage().capacity) == (before.overhead, 0)


def test_a_layer_with_vllms_kernel_for_cpus_is_left_to_vllm(
    split_by_expert, our_counts, monkeypatch
):
    monkeypatch.setattr(torch.ops._C, "prepack_moe_weight", lambda *_: None, raising=False)
    layer = Layer(split_by_expert(has_plain_experts=False), 8, 2)
    with pytest.raises(AssertionError) as error:  # vLLM's own gather needs NCCL.
        layer.split(layer.batches([3, 4]))
    assert error.traceback[-1].name == "all_gatherv"
    assert our_counts()["declined"] == {"vLLM's expert kernels for CPUs": 1}


def test_another_placement_of_experts_makes_all_ranks_decline(
    split_by_expert, our_counts, our_warnings
):
    split_by_expert(expert_placement_strategy="round_robin")
    assert our_counts() is None
    lines = [None] * dist.get_world_size()
    dist.all_gather_object(lines, our_warnings)
    (warning,) = (line for of_rank in lines for line in of_rank)
    assert "not in use for experts" in warning
    assert "expert_placement_strategy=round_robin" in warning


def test_without_expert_parallelism_nothing_starts(split_by_expert, our_counts, our_warnings):
    split_by_expert(enable_expert_parallel=False)
    assert our_counts() is None
    assert our_warnings == []
