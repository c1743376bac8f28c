"""A backward pass is right or raises, and a forward pass needs no `no_grad`."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from support import assert_same, ops
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import userbuffers

NO_GRADIENT = "userbuffers wrote, but its operators and readers have no gradients"
OVERWRITTEN = "modified by an inplace operation"

pytestmark = pytest.mark.filterwarnings("ignore:.*an autograd kernel was not registered")


def into_new(x):
    output = torch.empty_like(x)
    ops.all_reduce_out(x, output)
    return output


def in_place(x):
    x = x * 1
    ops.all_reduce_out(x, x)
    return x


def into_a_view(x):
    whole = torch.zeros(2, *x.shape, device=x.device)
    ops.broadcast_out(x, whole[1], 0)
    return whole


def over_an_old_result(x):
    output = x * 1
    ops.all_reduce_out(x * 2, output=output)
    return output


def through_the_weight(x):
    normed, residual = torch.ones_like(x), torch.ones_like(x)
    ops.all_reduce_rms_norm_out(normed, normed, x[0], 1e-5, residual, residual)
    return normed


def sent_to_itself(x):
    whole, own = torch.zeros(2, *x.shape, device=x.device), dist.get_rank()
    ops.send_recv((x,), (own,), (whole[1],), (own,))
    return whole


def dispatched(x):
    ranks = dist.get_world_size()
    ids = torch.arange(ranks, device=x.device).repeat(len(x), 1)
    return ops.dispatch([x, ids], ids, ranks, len(x), ranks)[0][0]


PROGRAMS = {
    "all_reduce": lambda x: ops.all_reduce(x),
    "linear": lambda x: ops.linear(torch.ones_like(x), x),
    "normed rows": lambda x: ops.all_reduce_rms_norm(x, torch.ones_like(x[0]), 1e-5)[0],
    "scales": lambda x: ops.all_reduce_rms_norm_quantize(x, x[0], 1e-5, "fp8_per_token")[1],
    **{
        program.__name__: program
        for program in [into_new, in_place, into_a_view, over_an_old_result, through_the_weight]
    },
    "send_recv": sent_to_itself,
    "dispatch": dispatched,
}


@pytest.mark.parametrize("how", ["eager", "under a mode", "compiled"])
def test_a_backward_pass_through_an_operator_raises(manager, how):
    for program in PROGRAMS.values():
        x = torch.nn.Parameter(torch.ones(4, 16, device=manager.device))
        with torch.no_grad():
            expected = program(x)
        if how == "compiled":
            program = torch.compile(program, fullgraph=True, backend="aot_eager")
        with FlopCounterMode(display=False) if how == "under a mode" else contextlib.nullcontext():
            result = program(x)
        assert_same(result.detach(), expected)
        with pytest.raises(RuntimeError, match=NO_GRADIENT):
            torch.autograd.grad(result.sum() + x.sum(), x)


def test_a_backward_pass_raises_after_a_graph_break_in_a_loop_too(manager):
    def program(x):
        rows = x * 2
        for row in range(2):
            torch._dynamo.graph_break()
            ops.all_reduce_out(rows[row], rows[row])
        return rows

    x = torch.nn.Parameter(torch.ones(2, 4, device=manager.device))
    result = torch.compile(program, backend="aot_eager")(x)
    assert (result == 2 * manager.world_size).all()
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        result.sum().backward()


def test_chunks_of_a_result_and_views_of_a_parameter_can_be_overwritten(manager):
    x = torch.nn.Parameter(torch.ones(manager.world_size, 4, device=manager.device))
    rows = x * 2
    for chunk in rows.chunk(2, 0):
        ops.all_reduce_out(chunk, chunk)
    assert (rows == 2 * manager.world_size).all()
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        torch.autograd.grad(rows.sum() + x.sum(), x)
    ops.all_gather_out(x[manager.rank, None], x)
    ops.all_reduce_out(x.view(-1), x.view(-1))
    assert x.is_leaf
    assert (x == manager.world_size).all()


def test_a_buffer_that_is_reused_keeps_no_earlier_steps_activations(manager):
    weight = torch.nn.Parameter(torch.ones(64, 64, device=manager.device))
    buffer, in_use = torch.empty_like(weight), []
    for _ in range(4):
        ops.all_reduce_out(torch.nn.functional.silu(ops.linear(weight, weight)), buffer)
        in_use.append(manager.usage().in_use)
    assert in_use[3] == in_use[0]


def test_a_backward_pass_that_does_not_reach_an_operator_is_right(manager):
    x = torch.ones(4, device=manager.device, requires_grad=True)
    (ops.all_reduce(x).detach() * x + ops.all_reduce(x.detach()) * x).sum().backward()
    assert x.grad.tolist() == [2 * manager.world_size] * 4


def test_other_ways_to_differentiate_raise_too(manager):
    x = torch.ones(4, device=manager.device)
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        torch.func.grad(lambda y: (ops.all_reduce(y) + y).sum())(x)
    with forward_ad.dual_level():
        assert (ops.all_reduce(x) == manager.world_size).all()
        with pytest.raises(RuntimeError, match=NO_GRADIENT):
            ops.all_reduce(forward_ad.make_dual(x, x))


def test_every_output_counts_as_modified(manager, tmp_path_factory):
    def new(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, device=manager.device)

    outputs = new(2, 16, dtype=torch.uint8), new(2, 1), new(2, 16), new(2, 16)
    versions = [output._version for output in outputs]
    ops.all_reduce_rms_norm_quantize_out(
        new(2, 16),
        *outputs[:2],
        new(16),
        1e-5,
        "fp8_per_token",
        None,
        outputs[2],
        output=outputs[3],
    )
    assert [output._version for output in outputs] == [version + 1 for version in versions]

    path = tmp_path_factory.mktemp("weights") / "file"
    path.write_bytes(bytes(16))
    for overwrite in [
        lambda saved: ops.all_reduce_out(saved, saved),
        lambda saved: userbuffers.StreamReader(path).readinto(saved),
    ]:
        saved = new(4)
        loss = (new(4).requires_grad_() * saved).sum()
        with torch.no_grad():
            overwrite(saved)
        with pytest.raises(RuntimeError, match=OVERWRITTEN):
            loss.backward()

    result = new(4).requires_grad_() * 2
    userbuffers.StreamReader(path).readinto(result)
    assert not result.requires_grad  # Nothing of its old value is left.


def test_parameters_and_inference_tensors_can_be_overwritten(manager):
    parameter = torch.nn.Parameter(torch.full((4,), float(manager.rank), device=manager.device))
    with torch.inference_mode():
        inferred = parameter + 1
    for tensor in [parameter, inferred]:
        ops.broadcast_out(tensor, tensor, 0)
    assert (parameter.tolist(), inferred.tolist()) == ([0] * 4, [1] * 4)
    assert parameter.is_leaf
