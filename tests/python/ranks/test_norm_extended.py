"""The fused call with E8M0 scales, a first norm, and the finalize of experts."""

import pytest
import torch
from support import assert_normed, assert_same, in_heap, noise, ops, parts, rms_norm, total

EPSILON = 1e-5


class Layer:
    def __init__(self, manager, rows=5, hidden=640, dtype=torch.bfloat16):
        self.device, self.shape = manager.device, (rows, hidden)
        inputs = parts(self.shape, dtype)
        self.sum = total(inputs)
        self.input = in_heap(inputs[manager.rank])
        self.residual = noise(self.shape, 1000, dtype).to(self.device)
        self.weight = noise(hidden, 1001, dtype).to(self.device)
        self.pre_weight = noise(hidden, 1002, dtype).to(self.device)
        self.norm = (self.weight, EPSILON)

    def in_e8m0(self, group):
        """The codes and the scales' bytes that follow from the normed rows."""
        normed, _ = ops.all_reduce_rms_norm(self.input, *self.norm, self.residual)
        groups = normed.cpu().float().unflatten(1, (-1, group))
        exponents = (groups.abs().amax(-1) / torch.tensor([448.0])).double().log2().ceil()
        codes = (groups / exponents.exp2().float()[..., None]).to(torch.float8_e4m3fn)
        return codes.flatten(1), (exponents + 127).to(torch.uint8)

    def quantize(self, quantization, **options):
        call = ops.all_reduce_rms_norm_quantize
        return call(self.input, *self.norm, quantization, self.residual, **options)[:2]


class Experts:
    """One rank's operands of a finalize. The ranks have different numbers of rows."""

    def __init__(self, rank, layer, top_k=3):
        (tokens, hidden), count = layer.shape, 6 + rank
        generator = torch.Generator().manual_seed(rank)
        self.rows = noise((count, hidden), 2000 + rank, layer.sum.dtype)
        self.indices = torch.randint(-1, count, (tokens, top_k), generator=generator).int()
        self.weights = noise((tokens, top_k), 3000 + rank)
        self.keywords = {
            "expert_rows": in_heap(self.rows),
            "row_indices": self.indices.to(layer.device),
            "router_weights": self.weights.to(layer.device),
        }

    def partial_sums(self, shared=None, is_weighted=True):
        sums = torch.zeros(len(self.indices), self.rows.shape[1])
        for indices, weights in zip(self.indices.t(), self.weights.t(), strict=True):
            rows = self.rows[indices.long()].float() * (weights[:, None] if is_weighted else 1)
            sums += torch.where(indices[:, None] >= 0, rows, 0)
        return (sums if shared is None else sums + shared.cpu().float()).to(self.rows.dtype)


def assert_all_same(seen, expected):
    for one, other in zip(seen, expected, strict=True):
        assert_same(one, other)


def test_mxfp8_follows_from_the_normed_values(manager):
    layer = Layer(manager, 37, 160)
    codes, exponents = layer.in_e8m0(32)
    quantized, scales = layer.quantize("mxfp8")
    assert_same(quantized, codes)
    assert_same(scales, exponents.view(torch.float8_e8m0fnu))

    _, tiles = layer.quantize("mxfp8", scale_layout="swizzled")
    assert (tiles.shape, tiles.dtype) == ((128, 8), torch.float8_e8m0fnu)
    rows = tiles.cpu().view(torch.uint8).view(2, 32, 4, 4).permute(2, 1, 0, 3).reshape(128, 8)
    assert_same(rows, torch.nn.functional.pad(exponents, (0, 3, 0, 91)))

    for dtype in [torch.uint8, torch.float8_e8m0fnu]:
        scales = torch.empty(37, 5, dtype=dtype, device=manager.device)
        ops.all_reduce_rms_norm_quantize_out(
            layer.input, quantized, scales, *layer.norm, "mxfp8", layer.residual
        )
        assert_same(scales.view(torch.uint8), exponents)


@pytest.mark.parametrize(("rows", "hidden"), [(5, 640), (1, 1152), (8, 512), (301, 1024)])
def test_packed_scales_are_words_in_columns_that_start_at_16_bytes(manager, rows, hidden):
    layer = Layer(manager, rows, hidden)
    codes, exponents = layer.in_e8m0(128)
    words = torch.nn.functional.pad(exponents, (0, -exponents.shape[1] % 4)).view(torch.int32)
    quantized, scales = layer.quantize("fp8_per_group", scale_layout="packed")
    assert scales.stride() == (1, (rows + 3) // 4 * 4)
    assert_all_same(
        (quantized, scales.clone(memory_format=torch.contiguous_format)), (codes, words)
    )

    padded = torch.full((words.shape[1], rows + 7), -1, dtype=torch.int32, device=manager.device)
    ops.all_reduce_rms_norm_quantize_out(
        layer.input,
        quantized,
        padded.t()[:rows],
        *layer.norm,
        "fp8_per_group",
        layer.residual,
        scale_layout="packed",
    )
    assert torch.equal(padded.t()[:rows].cpu(), words)
    assert (padded[:, rows:] == -1).all()


def test_no_rows_give_empty_results(manager):
    layer = Layer(manager, 0)
    assert layer.quantize("fp8_per_group", scale_layout="packed")[1].shape == (0, 2)
    assert layer.quantize("mxfp8")[1].shape == (0, 20)
    experts = Experts(manager.rank, layer).keywords
    output, residual = ops.all_reduce_rms_norm_extended(None, *layer.norm, **experts)
    assert output.shape == residual.shape == (0, 640)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_pre_weight_norms_the_sum_before_the_residual_is_added(manager, dtype):
    layer = Layer(manager, 7, 300, dtype)
    gemma = {"pre_weight": layer.pre_weight, "one_plus_weight": True}
    _, first = ops.all_reduce_rms_norm_extended(layer.input, *layer.norm, **gemma)
    assert_normed(first, rms_norm(layer.sum, 1 + layer.pre_weight.cpu().float(), EPSILON))

    results = ops.all_reduce_rms_norm_extended(layer.input, *layer.norm, layer.residual, **gemma)
    new = first + layer.residual
    assert_same(results[1], new)
    assert_normed(results[0], rms_norm(new.cpu(), 1 + layer.weight.cpu().float(), EPSILON))

    ops.all_reduce_rms_norm_extended_out(
        layer.input, layer.input, *layer.norm, layer.residual, layer.residual, **gemma
    )
    assert_all_same((layer.input, layer.residual), results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_finalize_makes_the_partial_sums_from_the_experts_rows(manager, dtype):
    layer = Layer(manager, 9, dtype=dtype)
    everyone = [Experts(rank, layer) for rank in range(manager.world_size)]
    own = everyone[manager.rank].keywords
    for has_shared, is_weighted in [(False, True), (True, True), (False, False)]:
        shared = parts(layer.shape, dtype) if has_shared else [None] * manager.world_size
        sums = [one.partial_sums(s, is_weighted) for one, s in zip(everyone, shared, strict=True)]
        output, residual = ops.all_reduce_rms_norm_extended(
            layer.input if has_shared else None,
            *layer.norm,
            layer.residual,
            **(own if is_weighted else {**own, "router_weights": None}),
        )
        assert_same(residual, total(sums) + layer.residual.cpu())
        assert_normed(output, rms_norm(residual.cpu(), layer.weight.cpu(), EPSILON))
        assert manager.find(output)


def test_a_finalize_goes_with_a_quantisation_and_a_sharded_residual_or_a_first_norm(manager):
    layer = Layer(manager, 7)
    experts = Experts(manager.rank, layer)
    sums, norm = experts.partial_sums().to(manager.device), (*layer.norm, "mxfp8")
    shard = layer.residual[manager.owned_rows(7)]
    assert_all_same(
        ops.all_reduce_rms_norm_quantize_extended(
            None, *norm, shard, **experts.keywords, sharded_residual=True
        ),
        ops.all_reduce_rms_norm_quantize(sums, *norm, shard, sharded_residual=True),
    )

    first = {"pre_weight": layer.pre_weight}
    expected = ops.all_reduce_rms_norm_quantize_extended(sums, *norm, layer.residual, **first)
    assert_same(
        expected[2], ops.all_reduce_rms_norm_extended(sums, *layer.norm, layer.residual, **first)[1]
    )
    quantized, scales, residual = results = [torch.empty_like(one) for one in expected]
    ops.all_reduce_rms_norm_quantize_extended_out(
        None, quantized, scales, *norm, layer.residual, residual, **first, **experts.keywords
    )
    assert_all_same(results, expected)


def test_bad_operands_are_refused_by_name(manager):
    layer = Layer(manager)
    good = Experts(manager.rank, layer).keywords
    indices = good["row_indices"]
    for change, words in [
        (dict.fromkeys(good), "input and expert_rows are both None"),
        ({"row_indices": None}, "must be given together"),
        ({"expert_rows": None, "row_indices": None}, "router_weights is given"),
        ({"row_indices": indices.long()}, "row_indices has the dtype"),
        ({"row_indices": indices[:, :0]}, "row_indices .* from 1 to 64"),
        ({"row_indices": indices.repeat(1, 22)}, "row_indices .* from 1 to 64"),
        ({"router_weights": good["router_weights"].half()}, "router_weights has the dtype"),
        ({"router_weights": good["router_weights"][1:]}, "router_weights has the shape"),
        ({"input": layer.input[1:]}, "input has the shape"),
        ({"pre_weight": layer.pre_weight.float()}, "pre_weight has the dtype"),
        ({"pre_weight": layer.pre_weight, "weight": layer.weight.float()}, "pre_weight goes with"),
    ]:
        keywords = {"input": None, "weight": layer.weight, "epsilon": EPSILON, **good, **change}
        with pytest.raises(RuntimeError, match=words):
            ops.all_reduce_rms_norm_extended(**keywords)

    quantized, floats = layer.quantize("fp8_per_group")
    for scales, quantization, layout, words in [
        (floats, "mxfp8", "row_major", "must have torch.float8_e8m0fnu"),
        (floats, "fp8_per_group", "packed", "must have torch.int32"),
        (floats[:, :2].int(), "fp8_per_group", "packed", r"packed needs \(1, 5 or more\)"),
        (floats, "mxfp8", "packed", "packed is for fp8-per-group"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            ops.all_reduce_rms_norm_quantize_out(
                layer.input, quantized, scales, *layer.norm, quantization, scale_layout=layout
            )
    assert_same(ops.all_reduce(layer.input), layer.sum)


def blocks(x, residual, weight, pre_weight, expert_rows, row_indices, router_weights):
    norm, experts = (weight, EPSILON), (expert_rows, row_indices, router_weights)
    x, residual = ops.all_reduce_rms_norm_extended(x, *norm, residual, pre_weight=pre_weight)
    ops.all_reduce_rms_norm_extended_out(x, x, *norm, residual, residual, None, None, *experts)
    codes, words, residual = ops.all_reduce_rms_norm_quantize_extended(
        None, *norm, "fp8_per_group", residual, None, None, None, *experts, scale_layout="packed"
    )
    return codes, words, words + 1, *ops.all_reduce_rms_norm_quantize(x, *norm, "mxfp8", residual)


def test_compiled_calls_give_the_eager_bits_and_strides_at_any_batch_size(manager):
    def inputs(rows):
        layer = Layer(manager, rows)
        experts = Experts(manager.rank, layer).keywords.values()
        return layer.input, layer.residual, layer.weight, layer.pre_weight, *experts

    compiled = torch.compile(blocks, fullgraph=True, dynamic=True)
    for rows in [13, 16, 130]:
        seen, expected = compiled(*inputs(rows)), blocks(*inputs(rows))
        assert_all_same(seen, expected)
        assert seen[1].stride() == expected[1].stride()
