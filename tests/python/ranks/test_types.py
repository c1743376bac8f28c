"""The narrow and unsigned types, products and scaled sums, in every operator that reduces."""

import functools

import numpy as np
import pytest
import torch
from support import assert_same, noise, ops, parts

INTEGERS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
FLOATS = {"sum": torch.add, "prod": torch.mul, "min": torch.minimum, "max": torch.maximum}
BOOLEANS = {"sum": torch.any, "max": torch.any, "prod": torch.all, "min": torch.all}
ROWS = 5


def assert_all_operators_give(manager, inputs, expected, op, **options):
    ranks, rank = manager.world_size, manager.rank
    mine = inputs[rank].to(manager.device)
    assert_same(ops.all_reduce(mine, op, **options), expected)
    assert_same(
        ops.reduce_scatter(mine, ranks, op, **options), expected[ROWS * rank : ROWS * (rank + 1)]
    )
    all_for_the_last = [0] * (ranks - 1) + [len(mine)]
    part = ops.reduce_scatter_v(mine, all_for_the_last, rank, op, **options)
    assert_same(part, expected[: all_for_the_last[rank]])
    output = torch.empty_like(mine)
    ops.reduce_out(mine, output, 0, op, **options)
    if rank == 0:
        assert_same(output, expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_integers_wrap_around_and_compare_over_their_whole_range(manager, dtype):
    limits, ranks = np.iinfo(dtype), manager.world_size
    values = np.random.default_rng(0).integers(
        limits.min, limits.max, (ranks, ROWS * ranks, 37), dtype, endpoint=True
    )
    for op, function in INTEGERS.items():
        expected = torch.from_numpy(function.reduce(values, dtype=dtype))
        assert_all_operators_give(manager, torch.from_numpy(values), expected, op)


def test_booleans_reduce_as_or_and_as_and(manager):
    inputs = torch.stack(parts((ROWS * manager.world_size, 37))) > 0
    for op, function in BOOLEANS.items():
        assert_all_operators_give(manager, inputs, function(inputs, 0), op)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16], ids=str)
def test_narrow_floats_reduce_in_fp32_and_round_once(manager, dtype):
    shape = (ROWS * manager.world_size, 37)
    inputs = [(noise(shape, rank).abs() + 0.1).to(dtype) for rank in range(manager.world_size)]
    wide = [one.float() for one in inputs]
    for op, function in FLOATS.items():
        assert_all_operators_give(manager, inputs, functools.reduce(function, wide).to(dtype), op)
    scaled = sum(one * 0.375 for one in wide).to(dtype)  # Each product is exact.
    assert_all_operators_give(manager, inputs, scaled, "premul_sum", scale=0.375)


def test_the_scale_of_a_float64_sum_keeps_all_its_bits(manager):
    ones = torch.ones(3, dtype=torch.float64)
    seen = ops.all_reduce(ones.to(manager.device), "premul_sum", scale=0.1)
    assert_same(seen, sum([ones * 0.1] * manager.world_size))
