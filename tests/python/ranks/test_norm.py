import pytest
import torch
from support import assert_normed, assert_same, in_heap, noise, ops, parts, rms_norm, total

EPSILON = 1e-5
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Case:
    def __init__(self, manager, shape=(5, 384), dtype=torch.bfloat16):
        inputs = parts(shape, dtype)
        self.sum = total(inputs)
        self.old = noise(shape, 1000, dtype)
        self.new = self.sum + self.old
        self.input = in_heap(inputs[manager.rank])
        self.residual = self.old.to(manager.device, copy=True)
        self.weight = noise(shape[-1:], 1001, dtype).to(manager.device)

    def normed(self):
        return ops.all_reduce_rms_norm(self.input, self.weight, EPSILON, self.residual)[0].cpu()

    def quantize(self, quantization, **options):
        quantized, scales, residual = ops.all_reduce_rms_norm_quantize(
            self.input, self.weight, EPSILON, quantization, self.residual, **options
        )
        assert_same(residual, self.new)
        return quantized, scales


def e4m3(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_norm_matches_the_reference(manager, dtype):
    for shape in [(769,), (0, 64), (2, 3, 576), (300, 1024)]:
        case = Case(manager, shape, dtype)
        output, residual = ops.all_reduce_rms_norm(case.input, case.weight, EPSILON, case.residual)
        assert_same(residual, case.new)
        assert_same(case.residual, case.old)
        assert_normed(output, rms_norm(case.new, case.weight.cpu(), EPSILON))


def test_a_bias_wide_weights_the_one_plus_form_and_no_residual(manager):
    case = Case(manager)
    weight, bias = noise((384,), 1), noise((384,), 2, torch.bfloat16)
    output, residual = ops.all_reduce_rms_norm(
        case.input,
        weight.to(manager.device),
        EPSILON,
        bias=bias.to(manager.device),
        one_plus_weight=True,
    )
    assert_same(residual, case.sum + bias)
    assert_normed(output, rms_norm(case.sum + bias, 1 + weight, EPSILON))


def test_the_out_form_works_in_place(manager):
    case = Case(manager)
    normed = case.normed()
    ops.all_reduce_rms_norm_out(
        case.input, case.input, case.weight, EPSILON, case.residual, case.residual
    )
    assert_same(case.input, normed)
    assert_same(case.residual, case.new)


def test_a_sharded_residual_is_gathered_after_the_last_call(manager):
    for rows in [1, 7]:
        case = Case(manager, (rows, 384))
        shard = case.residual[manager.owned_rows(rows)]
        output, shard = ops.all_reduce_rms_norm(
            case.input, case.weight, EPSILON, shard, sharded_residual=True
        )
        assert_same(output, case.normed())
        assert_same(ops.all_gather_rows(shard, rows), case.new)


def test_fp8_follows_from_the_normed_values(manager):
    case = Case(manager)
    normed = case.normed().float()
    scale = torch.tensor(0.03)
    quantized, scales = case.quantize("fp8_static", global_scale=scale.to(manager.device))
    assert_same(quantized, e4m3(normed * (1 / scale)))
    assert scales.shape == (0,)

    for quantization, width in [("fp8_per_token", 384), ("fp8_per_group", 128)]:
        groups = normed.view(5, -1, width)
        expected = groups.abs().amax(-1) / torch.tensor([448.0])
        quantized, scales = case.quantize(quantization)
        assert_same(scales, expected)
        assert_same(quantized, e4m3(groups / expected[..., None]).view(5, 384))

    _, scales = case.quantize(
        "fp8_per_group", scale_layout="column_major", power_of_two_scales=True
    )
    assert scales.stride() == (1, 5)
    assert_same(scales, expected.log2().ceil().exp2())


def test_nvfp4_follows_from_the_normed_values(manager):
    case = Case(manager, (37, 80))
    groups = case.normed().float().view(37, 5, 16)
    global_scale = torch.tensor([8.0], device=manager.device)
    expected = e4m3(8 * groups.abs().amax(-1) / torch.tensor([6.0]))
    quantized, scales = case.quantize("nvfp4", global_scale=global_scale)
    assert_same(scales, expected)
    exact = (groups * 8 / expected.float()[..., None]).view(37, 80)
    codes = torch.stack([quantized & 15, quantized >> 4], -1).view(37, 80).cpu()
    assert_same((E2M1[codes.long()] - exact).abs(), (E2M1 - exact[..., None]).abs().amin(-1))

    _, tiles = case.quantize("nvfp4", global_scale=global_scale, scale_layout="swizzled")
    assert tiles.shape == (128, 8)
    rows = tiles.cpu().view(2, 32, 4, 4).permute(2, 1, 0, 3).reshape(128, 8)
    assert_same(rows[:37, :5], expected)


def test_the_out_form_gives_both_outputs_and_leaves_the_gaps_of_the_scales(manager):
    case = Case(manager)
    expected, expected_scales = case.quantize("fp8_per_group")
    quantized, output = torch.empty_like(expected), torch.empty_like(case.input)
    padded = torch.full((3, 8), -1.0, device=manager.device)
    ops.all_reduce_rms_norm_quantize_out(
        case.input,
        quantized,
        padded.t()[:5],
        case.weight,
        EPSILON,
        "fp8_per_group",
        case.residual,
        output=output,
        scale_layout="column_major",
    )
    assert_same(quantized, expected)
    assert_same(output, case.normed())
    assert_same(padded.t()[:5], expected_scales)
    assert (padded[:, 5:] == -1).all()
