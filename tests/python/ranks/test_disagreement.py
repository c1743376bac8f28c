"""Ranks that do not make the same calls get a mismatch, and never a wrong result."""

import pytest
import torch
import torch.distributed as dist
from support import mismatch_of, ops

import userbuffers


def overlapping(x):
    ops.all_reduce_out(x[:2], x[1:3])


def overwriting_a_parameter(x):
    ops.all_reduce_out(torch.nn.Parameter(x), torch.nn.Parameter(x.clone()))


def compiled_scatter(x):
    torch.compile(lambda y: ops.reduce_scatter(y, 2), backend="aot_eager")(x)


# Each is refused by another layer, with a message that has the given words.
REFUSALS = {
    "communicator": (overlapping, "overlap"),
    "operator": (lambda x: ops.all_reduce(x, "summ"), "op is 'summ'"),
    "fused operator": (lambda x: ops.all_reduce_rms_norm(x, x, 1e-5), "weight has the shape"),
    "overload": (lambda x: ops.broadcast.default(x, -1), "root is -1"),
    "group name": (lambda x: ops.all_reduce(x, group_name="tpp"), "group_name is 'tpp'"),
    "schema": (lambda x: ops.all_reduce(x, tag="first"), "all_reduce"),
    "lazy view": (lambda x: ops.all_reduce_out(x, torch._neg_view(x)), "negated view"),
    "meta": (lambda x: ops.all_reduce_out(x, x.to("meta")), "output is on meta"),
    "compiler": (lambda x: compiled_scatter(x[0, 0]), "out of range"),
    "autograd": (overwriting_a_parameter, "leaf"),
    "list": (lambda x: ops.dispatch([x, x.to("meta")], x.int(), 4, 4, 2), "is on meta"),
    "reader": (lambda x: userbuffers.StreamReader().collective_open(7), "expected str"),
}


@pytest.mark.parametrize("layer", REFUSALS)
def test_a_call_that_one_rank_skips_after_a_refusal_is_named(start, device, peers, layer):
    manager, (call, words) = start(device), REFUSALS[layer]
    x = torch.ones(4, 4, device=device)
    if manager.rank == 1:
        with pytest.raises((RuntimeError, TypeError), match=words):
            call(x)
    message = mismatch_of(manager, lambda: ops.all_reduce(x))
    assert "rank 1" in message
    assert words in message


def test_every_layer_counts_a_refusal_once_so_ranks_that_are_all_refused_carry_on(manager):
    x = torch.ones(4, 4, device=manager.device)
    calls = [call for call, _ in REFUSALS.values()]
    for step in range(len(calls)):
        with pytest.raises((RuntimeError, TypeError)):
            calls[step if manager.rank == 0 else 0](x.clone())
        assert (ops.all_reduce(x) == manager.world_size).all()


def test_a_call_on_meta_tensors_counts_as_skipped(start, device, peers):
    manager, x = start(device), torch.ones(4, device=device)
    assert ops.all_reduce(x.to("meta")).shape == x.shape
    assert (ops.all_reduce(x) == manager.world_size).all()
    dist.barrier()
    if manager.rank == 1:
        ops.all_reduce(x.to("meta"))
    assert "on meta" in mismatch_of(manager, lambda: ops.all_reduce(x))


def test_a_local_call_or_a_trace_that_fails_is_no_refusal(manager):
    x = torch.ones(4, 4, device=manager.device)
    if manager.rank == 0:
        with pytest.raises(RuntimeError, match="weight has the shape"):
            ops.linear(x, x[:, :2])
        with torch._subclasses.FakeTensorMode(), pytest.raises(RuntimeError, match="tag"):
            ops.all_reduce(torch.ones(4), tag="first")
        assert "all_reduce" in torch.fx.symbolic_trace(lambda y: ops.all_reduce(y) + 1).code
    assert (ops.all_reduce(x) == manager.world_size).all()


def combined(rows, ids, ranks):
    _, _, routing = ops.dispatch([], ids, 4, 1, ranks)
    return ops.combine(rows, routing, ids, 4)


DIFFERENCES = {
    "all_reduce": lambda x, ranks: ops.all_reduce(x),
    "all_reduce_out": lambda x, ranks: ops.all_reduce_out(x, x),
    "reduce_scatter": lambda x, ranks: ops.reduce_scatter(x, ranks),
    "all_gather": lambda x, ranks: ops.all_gather(x, ranks),
    "all_gather_rows": lambda x, ranks: ops.all_gather_rows(x[None], ranks),
    "broadcast": lambda x, ranks: ops.broadcast(x, 0),
    "reduce": lambda x, ranks: ops.reduce(x, 0),
    "gather": lambda x, ranks: ops.gather(x, ranks, 0),
    "scatter": lambda x, ranks: ops.scatter(x, ranks, 0),
    "all_to_all": lambda x, ranks: ops.all_to_all(x),
    "all_gather_v": lambda x, ranks: ops.all_gather_v(x[None], [1] * ranks),
    "reduce_scatter_v": lambda x, ranks: ops.reduce_scatter_v(
        x[None], [1] + [0] * (ranks - 1), dist.get_rank()
    ),
    "all_to_all_v": lambda x, ranks: ops.all_to_all_v(
        x.expand(ranks, *x.shape), [1] * ranks, [1] * ranks
    ),
    "dispatch": lambda x, ranks: ops.dispatch([x[None]], x[0, :1, :1].int(), 4, 1, ranks),
    "combine": lambda x, ranks: combined(x.expand(ranks, *x.shape), x[0, :1, :1].int(), ranks),
    "norm": lambda x, ranks: ops.all_reduce_rms_norm(x, x[0, 0], 1e-5),
}


@pytest.mark.parametrize("operator", DIFFERENCES)
def test_shapes_of_the_same_size_must_agree(start, device, peers, operator):
    manager = start(device)
    x = torch.ones((6, 12, 8) if manager.rank == 1 else (12, 6, 8), device=device)
    assert "shape" in mismatch_of(manager, lambda: DIFFERENCES[operator](x, manager.world_size))


def test_types_that_travel_as_bytes_must_agree(start, device, peers):
    manager = start(device)
    x = torch.empty(4, dtype=torch.int16 if manager.rank == 1 else torch.uint16, device=device)
    assert "type" in mismatch_of(manager, lambda: ops.broadcast(x, 0))
