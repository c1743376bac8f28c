"""SGLang's decoder layers and norms, with their all-reduces given to the fused call."""

import pytest
import torch
import torch.distributed as dist
from sglang_parts import HIDDEN, IS_OLD, Stack, batch_of, parts


def fused_in(layers):
    """SGLang 0.5 fuses after attention. Later versions also fuse between layers."""
    return layers if IS_OLD else 2 * layers - 1


def values_in(tensors):
    return [one.unique().tolist() for one in tensors]


def make_norm(kind="RMSNorm", epsilon=1e-6, **options):
    from sglang.srt.layers import layernorm

    norm = getattr(layernorm, kind)(HIDDEN, epsilon, **options)
    norm.weight.data = torch.linspace(0.5, 1.5, HIDDEN)
    return norm


def random_parts(rows, scale=1.0):
    """Each rank's partial sum, and a residual."""
    generator = torch.Generator().manual_seed(rows)
    *inputs, residual = scale * torch.randn(
        dist.get_world_size() + 1, rows, HIDDEN, generator=generator
    )
    return inputs, residual


def check_against_sglang(norm, scale=1.0):
    inputs, residual = random_parts(4, scale)
    mine, kept = inputs[dist.get_rank()].clone(), residual.clone()
    results = norm.forward_with_allreduce_fusion(mine, kept)
    assert torch.equal(mine, inputs[dist.get_rank()])
    assert torch.equal(kept, residual)
    torch.testing.assert_close(results, norm(sum(inputs), residual), rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("rows", [1, 4, 2049])  # SGLang's own fusion ends at 2,048.
def test_layers_fuse_at_every_size_and_the_next_stage_gets_the_whole_sum(counts, rows):
    assert values_in(Stack().run(torch.zeros(rows, HIDDEN), layers=2)) == [[12]]
    assert counts.as_dict() == {"carried": 4, "fused": fused_in(2), "declined": {}}


def test_a_reader_between_layers_sees_the_whole_sum(counts):
    assert values_in(Stack().run(torch.zeros(4, HIDDEN), read_between=True)) == [[6], [12], [18]]
    assert (counts.carried, counts.fused) == (6, 3)


def test_every_reader_sees_the_whole_sum_where_no_norm_can_be_fused(counts):
    stack = Stack()
    for layer in stack.layers:
        layer.input_layernorm.variance_size_override = 64
        layer.post_attention_layernorm.variance_size_override = 64
    assert values_in(stack.run(torch.zeros(4, HIDDEN))) == [[18]]
    assert values_in(stack.run(torch.zeros(4, HIDDEN), read_between=True)) == [[6], [12], [18]]
    assert (counts.carried, counts.fused) == (12, 0)


@pytest.mark.parametrize("kind", ["RMSNorm", "GemmaRMSNorm"])
@pytest.mark.parametrize("epsilon", [1e-5, 1e-6, 1e-8])
def test_a_fused_norm_has_its_own_epsilon_and_overwrites_nothing(counts, kind, epsilon):
    check_against_sglang(make_norm(kind, epsilon), scale=1e-3)
    assert (counts.carried, counts.fused) == (1, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"var_hidden_size": 64},
        {"cast_x_before_out_mul": True},
        {"fp32_residual": True},
        {"override_orig_dtype": torch.float16},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_norm_with_other_arithmetic_runs_itself_on_the_whole_sum(counts, options):
    check_against_sglang(make_norm(**options))
    assert (counts.carried, counts.fused) == (1, 0)


def test_a_subclass_runs_itself_and_cannot_overwrite_the_residual(counts):
    from sglang.srt.layers.layernorm import RMSNorm

    class InPlace(RMSNorm):
        """Like SGLang's kernels for GPUs, it writes into both of its arguments."""

        def forward(self, rows, residual):
            residual += rows
            return rows.copy_(residual).neg_(), residual

    check_against_sglang(InPlace(HIDDEN))
    assert (counts.carried, counts.fused) == (1, 0)


@pytest.mark.parametrize("options", [{}, {"var_hidden_size": 64}], ids=["fused", "unfused"])
def test_an_addition_joins_the_residual_and_the_residual_may_be_missing(group, options):
    norm, inputs = make_norm(**options), parts(4, HIDDEN)
    mine, total, ones = inputs[group.rank], sum(inputs), torch.ones(4, HIDDEN)
    for residual, addition, expected in [
        (ones, 2 * ones, total + 3),
        (None, ones, total + 1),
        (None, None, total),
    ]:
        results = norm.forward_with_allreduce_fusion(mine, residual, addition)
        torch.testing.assert_close(results, (norm(expected), expected))


def test_one_residual_of_zeros_can_serve_two_runs(group):
    """The embeddings are the first layer's residual."""
    zeros, stack = torch.zeros(4, HIDDEN), Stack()
    assert values_in(stack.run(zeros)) == values_in(stack.run(zeros)) == [[18]]
    assert not zeros.any()


def test_deterministic_mode_is_fused_and_a_row_has_the_same_bits_in_every_batch(make_groups):
    group = make_groups(enable_deterministic_inference=True)
    assert values_in(Stack().run(torch.zeros(4, HIDDEN))) == [[18]]
    assert group.userbuffers_carrier.counts.fused == fused_in(3)

    norm = make_norm().bfloat16()
    inputs, residual = random_parts(2049)
    mine, residual = inputs[group.rank].bfloat16(), residual.bfloat16()
    whole = norm.forward_with_allreduce_fusion(mine, residual)
    for rows in (1, 2, 17, 256, 2048):
        results = norm.forward_with_allreduce_fusion(mine[-rows:], residual[-rows:])
        assert all(torch.equal(one, of[-rows:]) for one, of in zip(results, whole, strict=True))
    assert group.userbuffers_carrier.counts.fused == fused_in(3) + 6


def test_nothing_is_fused_where_the_bits_must_be_a_trainers(make_groups):
    group = make_groups(rl_on_policy_target="fsdp")
    assert values_in(Stack().run(torch.zeros(4, HIDDEN))) == [[18]]
    assert group.userbuffers_carrier.counts.as_dict() == {"carried": 6, "fused": 0, "declined": {}}


def test_a_sum_over_another_group_is_not_fused(make_groups):
    """Under data-parallel attention with two ranks, attention's group is a single rank."""
    arguments = {"dp_size": 2, "enable_dp_attention": True} if IS_OLD else {"attn_dp_size": 2}
    group = make_groups(**arguments)
    norm, mine, ones = make_norm(), parts(4, HIDDEN)[group.rank], torch.ones(4, HIDDEN)
    torch.testing.assert_close(norm.forward_with_allreduce_fusion(mine, ones), norm(mine, ones))
    assert group.userbuffers_carrier.counts.carried == 0


@pytest.mark.parametrize("kind", ["RMSNorm", "GemmaRMSNorm"])
def test_a_fused_norm_compiles_without_a_break(counts, kind):
    norm = make_norm(kind)
    fuse = torch.compile(norm.forward_with_allreduce_fusion, fullgraph=True, backend="aot_eager")
    inputs, residual = random_parts(4)
    torch.testing.assert_close(fuse(inputs[dist.get_rank()], residual), norm(sum(inputs), residual))
    assert counts.fused == 1


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_layers_fuse_at_every_size_without_compiling_again(counts, backend):
    torch.compiler.reset()
    # The compiler cannot trace the records that SGLang 1.0 passes between layers.
    run = torch.compile(Stack().forward, fullgraph=IS_OLD, dynamic=True, backend=backend)
    for number, rows in enumerate((4, 4, 2049), start=1):
        zeros = torch.zeros(rows, HIDDEN)
        # SGLang's norms choose their kernel in their first call, which changes the compiled code.
        with torch.compiler.set_stance("default" if rows == 4 else "fail_on_recompile"):
            assert values_in(run(zeros, batch_of(rows))) == [[18]]
        assert not zeros.any()
        assert (counts.carried, counts.fused) == (6 * number, fused_in(3) * number)
