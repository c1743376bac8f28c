"""The fusion pass, on graphs that vLLM traces from its own layers."""

import pkgutil

import pytest
import torch
import torch.distributed as dist
from compiling import HIDDEN, compiled, noise, norm_layer, partial_sums
from vllm.compilation.passes import pass_manager
from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

from userbuffers_plugin._carrier import Carrier
from userbuffers_plugin._vllm import _take_over


class Body(torch.nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = torch.nn.ModuleList(layers)

    def forward(self, x, residual):
        return self.function(x, residual, *self.layers)


def one_layer(x, residual, norm):
    return norm(all_reduce(x), residual.clone())


def check(counts, make_body, x, residual, *, fused, **tolerances):
    """The compiled body fuses that many calls, gives what the plain body gives, and keeps its
    inputs. Returns the results."""
    kept = x.clone(), residual.clone()
    with compiled(make_body) as (model, plain):
        results = model(x, residual)
        assert counts.fused == fused
        torch.testing.assert_close((x, residual), kept, rtol=0, atol=0)
        torch.testing.assert_close(results, plain(x, residual), **tolerances)
    return results


def test_five_norms_are_fused_each_with_its_epsilon_and_a_partial_norm_is_not(counts):
    def function(x, residual, *norms):
        results = [norm(all_reduce(x * (1 + n)), residual + 0) for n, norm in enumerate(norms)]
        return [*results[:4], results[4][0], results[5]]  # The fifth residual goes unused.

    def make_body():
        norms = [norm_layer(epsilon) for epsilon in (1e-5, 1e-6, 1e-8, 1e-6, 1e-5)]
        return Body(function, *norms, norm_layer(var_hidden_size=HIDDEN // 2))

    check(counts, make_body, partial_sums() / 1000, noise(4, 9) / 1000, fused=5)


def test_every_reader_between_layers_sees_the_whole_sum(counts):
    def function(x, residual, first, second, third):
        embedded = all_reduce(x)  # As in a first layer, the sum is also the residual.
        normed = first(embedded)
        tapped = all_reduce(x + normed * 0)
        tap = tapped.clone()
        normed, residual = second(tapped, embedded.clone())
        _, residual = third(all_reduce(x + normed * 0), residual)
        return embedded, tap, residual, all_reduce(x + residual * 0)  # Here a stage ends.

    x = torch.full((4, HIDDEN), dist.get_rank() + 1.0)
    total = sum(range(1, dist.get_world_size() + 1))
    layers = lambda: Body(function, *(norm_layer() for _ in range(3)))  # noqa: E731
    results = check(counts, layers, x, torch.zeros_like(x), fused=2)
    assert [one.unique().item() for one in results] == [total, total, 3 * total, total]


def test_a_residual_that_the_model_adds_by_itself_is_fused(counts):
    """vLLM runs Llama in this form, with the code of transformers."""

    def function(x, residual, norm):
        first = residual[None] + all_reduce(x[None])
        normed = norm(first)
        second = all_reduce(normed * x) + first
        scaled = torch.add(residual, all_reduce(x * 2), alpha=3)
        early = residual + all_reduce(x * 3)
        return norm(second), second, norm(scaled), early.sum(0), norm(early)

    check(counts, lambda: Body(function, norm_layer(1e-8)), partial_sums(), noise(4, 9), fused=2)


def test_a_shared_residual_and_a_kept_input_are_not_overwritten(counts):
    def function(x, residual, first, second):
        zeros, kept = torch.zeros_like(x), x * 2
        return first(all_reduce(kept), zeros), second(all_reduce(x), zeros), zeros, kept

    def make_body():
        return Body(function, norm_layer(kind=GemmaRMSNorm), norm_layer(kind=GemmaRMSNorm))

    _, _, zeros, _ = check(counts, make_body, partial_sums(), noise(4, 9), fused=2)
    assert not zeros.any()


def test_a_model_with_nothing_to_fuse_gets_a_warning(counts, our_warnings):
    def make_body():
        return Body(one_layer, norm_layer(var_hidden_size=HIDDEN // 2))

    check(counts, make_body, partial_sums(), noise(4, 9), fused=0)
    (warning,) = our_warnings
    assert "nothing to fuse" in warning
    assert "1 for a norm over part of the row" in warning


def test_a_row_has_the_same_bits_in_every_batch(counts):
    x, residual = partial_sums(2048, torch.bfloat16), noise(2048, 9, torch.bfloat16)
    with compiled(lambda: Body(one_layer, norm_layer(dtype=torch.bfloat16))) as (model, _):
        firsts = [model(x[:rows], residual[:rows])[0][0] for rows in (2048, 256, 32, 2, 1)]
    assert counts.fused == 5
    assert all(torch.equal(first, firsts[0]) for first in firsts)


@pytest.mark.parametrize(
    ("shape", "is_static", "is_also_read", "is_in_the_call"),
    [
        (GroupShape.PER_TENSOR, True, False, True),
        (GroupShape.PER_TOKEN, True, False, True),
        (GroupShape.PER_TOKEN, False, False, True),
        (GroupShape.PER_TOKEN, False, True, False),
        (GroupShape.PER_TENSOR, False, False, False),
    ],
    ids=["static", "static_reshaped", "per_token", "rows_also_read", "dynamic_per_tensor"],
)
@pytest.mark.parametrize("adds_by_itself", [False, True], ids=["vllm", "transformers"])
def test_fp8_joins_the_call_where_it_can(
    counts, adds_by_itself, shape, is_static, is_also_read, is_in_the_call
):
    static_scale = torch.tensor([0.02]) if is_static else None

    def function(x, residual, norm, quantize):
        if adds_by_itself:
            residual = residual[None] + all_reduce(x[None])
            normed = norm(residual).view(-1, HIDDEN)
        else:
            normed, residual = one_layer(x, residual, norm)
        codes, scale = quantize(normed, static_scale)
        return codes, scale, residual, normed if is_also_read else None

    def make_body():
        return Body(function, norm_layer(dtype=torch.bfloat16), QuantFP8(is_static, shape))

    x, residual = partial_sums(4, torch.bfloat16), noise(4, 9, torch.bfloat16)
    with compiled(make_body) as (model, plain), torch.profiler.profile() as profile:
        seen, expected = model(x, residual), plain(x, residual)
    names = {event.name for event in profile.events()}
    assert counts.fused == 1
    assert ("userbuffers::all_reduce_rms_norm_quantize" in names) == is_in_the_call
    # Each side rounds to bf16 in its own places, which can move a value to the next code.
    values = [codes.float() * scale for codes, scale, *_ in (seen, expected)]
    torch.testing.assert_close(*values, rtol=0.14, atol=1e-2)
    assert (values[0] - values[1]).abs().mean() < 0.02
    torch.testing.assert_close(seen[1:], expected[1:], rtol=0.02, atol=1e-2)


@pytest.mark.parametrize(
    ("module", "name", "kind"),
    [
        ("vllm.models.common.ops", "fused_allreduce_rms_norm", RMSNorm),
        ("vllm.model_executor.layers", "fused_allreduce_gemma_rms_norm", GemmaRMSNorm),
    ],
    ids=["plain", "gemma"],
)
def test_a_model_that_fuses_by_itself_gets_the_fused_call(counts, module, name, kind):
    pytest.importorskip(f"{module}.{name}")
    helper = pkgutil.resolve_name(f"{module}.{name}:{name}")

    def function(x, residual, norm):
        return helper(x, residual.clone(), norm)

    x, residual = partial_sums(), noise(4, 9)
    with compiled(lambda: Body(function, norm_layer(kind=kind))) as (model, eager):
        expected = one_layer(x, residual, *eager.layers)
        torch.testing.assert_close(eager(x, residual), expected)
        torch.testing.assert_close(model(x, residual), expected)
    assert (counts.carried, counts.fused) == (3, 2)


def test_the_pass_leaves_no_pattern_for_vllms_flashinfer_pass(counts, monkeypatch):
    """That pass needs a GPU, so a pass that only looks takes its place in vLLM's own list."""
    from vllm.compilation.passes.inductor_pass import InductorPass

    left = []

    class AllReduceFusionPass(InductorPass):
        def __init__(self, config):
            pass

        def __call__(self, graph):
            target = torch.ops.vllm.all_reduce.default
            left.append(graph.find_nodes(op="call_function", target=target))

    configure = pass_manager.PostGradPassManager.configure

    def configure_as_on_hopper(manager, config):
        with monkeypatch.context() as patch:
            patch.setattr(config.compilation_config.pass_config, "fuse_allreduce_rms", True)
            patch.setattr(type(pass_manager.current_platform), "is_cuda", lambda _: True)
            configure(manager, config)

    monkeypatch.setattr(pass_manager, "AllReduceFusionPass", AllReduceFusionPass, raising=False)
    monkeypatch.setattr(pass_manager.PostGradPassManager, "configure", configure_as_on_hopper)
    check(counts, lambda: Body(one_layer, norm_layer(3e-5)), partial_sums(), noise(4, 9), fused=1)
    assert left == [[]]


def test_the_cache_serves_a_graph_only_to_the_code_that_built_it(
    make_groups, tmp_path, monkeypatch
):
    def run(cache):
        """In new groups, which have new names. Returns the rows, and whether they were fused."""
        group = make_groups()
        with compiled(lambda: Body(one_layer, norm_layer(2e-5)), cache) as (model, _):
            normed, _ = model(partial_sums(), noise(4, 9))
        carrier = getattr(group.device_communicator, "userbuffers_carrier", None)
        return normed, isinstance(carrier, Carrier) and carrier.counts.fused == 1

    def graphs_in(cache):
        return len(list(cache.glob("torch_compile_cache/torch_aot_compile/*")))

    cold, is_fused = run(tmp_path)
    assert is_fused
    assert graphs_in(tmp_path) == 1
    for cache in (tmp_path, tmp_path if dist.get_rank() == 0 else tmp_path / "cold"):
        warm, is_fused = run(cache)
        assert is_fused
        assert torch.equal(warm, cold)
    assert graphs_in(tmp_path) == 1

    monkeypatch.setattr(_take_over, "fingerprint", lambda: "another version")
    assert torch.equal(run(tmp_path)[0], cold)
    assert graphs_in(tmp_path) == 2

    monkeypatch.setattr("userbuffers_plugin._vllm._objection", lambda *_: "it is off")
    stock, is_fused = run(tmp_path)
    assert not is_fused
    assert graphs_in(tmp_path) == 3
    torch.testing.assert_close(stock, cold)
