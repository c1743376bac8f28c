import functools
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import userbuffers

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

FOLDS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def strided(values):
    return values.new_empty((*values.shape, 2))[..., 1].copy_(values)


@pytest.fixture(params=[torch.clone, strided], ids=["contiguous", "strided"])
def of(request, device):
    """The tensor of a rank. Its values are small, so that sums are exact."""

    def make(rank, *shape, dtype=torch.float32):
        generator = torch.Generator().manual_seed(rank)
        values = torch.randint(0, 2 if dtype == torch.bool else 6, shape, generator=generator)
        return request.param(values.to(device, dtype))

    return make


def same(seen, expected):
    torch.testing.assert_close(seen, expected, rtol=0, atol=0)


@pytest.mark.parametrize("op", FOLDS)
def test_every_op_works_in_every_reduction(call, of, rank, size, op):
    inputs = [of(one, size, 5, dtype=torch.int32) for one in range(size)]
    total, op = functools.reduce(FOLDS[op], inputs), getattr(ReduceOp, op)
    x, y = (of(rank, size, 5, dtype=torch.int32) for _ in range(2))
    part = of(99, 5, dtype=torch.int32)
    call(dist.reduce_scatter_tensor, part, x, op)
    same(part, total[rank])
    call(dist.all_reduce, x, op)
    same(x, total)
    call(dist.reduce, y, size - 1, op)
    same(y, total if rank == size - 1 else inputs[rank])


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (7, 3), (300_001,)])
def test_all_reduce_takes_any_shape_and_the_usual_dtypes(call, of, rank, size, shape):
    for dtype in [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.complex64]:
        x = of(rank, *shape, dtype=dtype)
        call(dist.all_reduce, x)
        same(x, functools.reduce(torch.add, [of(one, *shape, dtype=dtype) for one in range(size)]))


def test_averages_and_factors_of_each_rank(call, of, rank, size):
    x, y = of(rank, 9), of(rank, 9)
    call(dist.all_reduce, x, ReduceOp.AVG)
    torch.testing.assert_close(x, sum(of(one, 9) for one in range(size)) / size)
    call(dist.all_reduce, y, dist._make_nccl_premul_sum(rank + 0.5))
    same(y, sum(of(one, 9) * (one + 0.5) for one in range(size)))


def test_ranks_may_differ_in_shapes_and_strides(device, rank, size):
    values = torch.arange(6.0, device=device)
    x = values.clone() if rank == 0 else values.view(2, 3).t().contiguous().t()
    dist.all_reduce(x)
    same(x.flatten(), values * size)


def test_parameters_and_inference_tensors_are_only_data(call, of, rank, size):
    total = sum(of(one, 4) for one in range(size))
    parameter = torch.nn.Parameter(of(rank, 4))
    call(dist.all_reduce, parameter)
    same(parameter.detach(), total)
    with torch.inference_mode():
        x = of(rank, 4)
        call(dist.all_reduce, x)
    same(x, total)


def test_broadcast_gather_and_scatter_work_from_every_root(call, of, rank, size):
    make = functools.partial(of, dtype=torch.int16)  # The kernels do not know this dtype.
    everyones = [make(one, 2, 3) for one in range(size)]
    for root in range(size):
        x = make(rank, 2, 3)
        parts = [make(99, 2, 3) for _ in range(size)] if rank == root else None
        call(dist.gather, x, parts, root)
        same(parts, everyones if rank == root else None)
        call(dist.broadcast, x, root)
        same(x, everyones[root])
        call(dist.scatter, x, parts, root)
        same(x, everyones[rank])


@pytest.mark.parametrize("growth", [0, 2], ids=["even", "uneven"])
def test_the_list_forms_take_parts_of_any_sizes(call, of, rank, size, growth):
    rows = [growth * one or 1 - growth // 2 for one in range(size)]
    outputs = [of(99, count, 3) for count in rows]
    call(dist.all_gather, outputs, of(rank, rows[rank], 3))
    same(outputs, [of(one, rows[one], 3) for one in range(size)])

    part = of(99, rows[rank], 3)
    call(dist.reduce_scatter, part, [of(rank, count, 3) for count in rows])
    same(part, sum(of(one, rows[rank], 3) for one in range(size)))

    outputs = [of(99, rows[rank], one + 1) for one in range(size)]
    call(dist.all_to_all, outputs, [of(10 * rank + to, rows[to], rank + 1) for to in range(size)])
    same(outputs, [of(10 * one + rank, rows[rank], one + 1) for one in range(size)])


def test_all_to_all_single_splits_rows(call, of, rank, size):
    x = of(rank, size, 4)
    call(dist.all_to_all_single, x, x)
    same(x, torch.stack([of(one, size, 4)[rank] for one in range(size)]))

    output = of(99, size * rank, 2)
    sent = torch.cat([of(10 * rank + to, to, 2) for to in range(size)])
    call(dist.all_to_all_single, output, sent, [rank] * size, list(range(size)))
    same(output, torch.cat([of(10 * one + rank, rank, 2) for one in range(size)]))


@pytest.mark.parametrize("where", ["own", "first"])
def test_a_part_may_lie_anywhere_in_the_whole(call, of, rank, size, where):
    whole = of(99, size * 5)
    part = whole.view(size, 5)[rank if where == "own" else 0].copy_(of(rank, 5))
    call(dist.all_gather_into_tensor, whole, part)
    same(whole, torch.cat([of(one, 5) for one in range(size)]))
    call(dist.reduce_scatter_tensor, part, whole)
    same(part, of(rank, 5) * size)


def test_the_coalesced_forms(call, of, rank, size):
    tensors = [of(rank, 3), of(rank, 2, 4)]
    outputs = [[of(99, 3), of(99, 2, 4)] for _ in range(size)]
    call(dist.all_gather_coalesced, outputs, tensors)
    same(outputs, [[of(one, 3), of(one, 2, 4)] for one in range(size)])
    call(dist.all_reduce_coalesced, tensors)
    same(tensors, [sum(parts) for parts in zip(*outputs, strict=True)])


def test_coalesced_tensors_that_share_memory_are_reduced_once(call, of, rank, size):
    x, total = of(rank, 6), sum(of(one, 6) for one in range(size))
    call(dist.all_reduce_coalesced, [x, x])
    same(x, total)
    call(dist.all_reduce_coalesced, [x[5:], x] if rank == 0 else [x[5:].clone(), x])
    same(x, total * size)


@pytest.mark.parametrize("names_device", [False, True])
def test_the_coalescing_manager(of, device, rank, size, names_device):
    parts, wholes = [of(rank, 3), of(rank, 5)], [of(99, 3 * size), of(99, 5 * size)]
    coalescing = functools.partial(dist._coalescing_manager, None, device if names_device else None)
    with coalescing(async_ops=True) as manager:
        for whole, part in zip(wholes, parts, strict=True):
            dist.all_gather_into_tensor(whole, part)
    manager.wait()
    same(wholes, [torch.cat([of(one, count) for one in range(size)]) for count in (3, 5)])
    with coalescing():
        for whole, part in zip(wholes, parts, strict=True):
            dist.reduce_scatter_tensor(part, whole)
    same(parts, [of(rank, 3) * size, of(rank, 5) * size])


def test_sparse_tensors_are_summed(call, rank, size):
    dense = [torch.eye(5)[: one + 1].sum(0).diag() for one in range(size)]
    x = dense[rank].to_sparse(1)
    call(dist.all_reduce, x)
    same(x.to_dense(), sum(dense))


def test_objects(rank, size):
    everyones, own = [{"rank": "x" * one} for one in range(size)], [None]
    gathered = [None] * size
    dist.all_gather_object(gathered, everyones[rank])
    assert gathered == everyones
    dist.scatter_object_list(own, everyones if rank == 0 else None, src=0)
    assert own == [everyones[rank]]
    dist.broadcast_object_list(own, src=1)
    assert own == [everyones[1]]
    if rank == 0:
        dist.send_object_list(everyones, dst=1)
    if rank == 1:
        received = [None] * size
        assert dist.recv_object_list(received, 0) == 0
        assert received == everyones


def test_the_short_forms_of_a_groups_own_methods(of, rank, size):
    group, x, y = dist.group.WORLD, of(rank, 4), of(rank, 4)
    group.allreduce(x, ReduceOp.MAX).wait()
    same(x, functools.reduce(torch.maximum, [of(one, 4) for one in range(size)]))
    outputs = [of(99, 4) for _ in range(size)]
    group.allgather(outputs, y).wait()
    same(outputs, [of(one, 4) for one in range(size)])
    same(group.broadcast(y, root=1).get_future().wait(), [of(1, 4)])
    assert group.barrier().wait()


def test_a_groups_own_methods_take_their_arguments_by_name(of, rank, size):
    group, x, parts = dist.group.WORLD, of(rank, 4), [of(99, 4) for _ in range(size)]
    group.allgather(input_tensor=x, output_tensors=parts).wait()
    same(parts, [of(one, 4) for one in range(size)])
    group.broadcast(root=1, tensor=x).wait()
    group.allreduce(tensors=[x]).wait()
    same(x, of(1, 4) * size)
    sent, received = of(rank, size * (size + 1) // 2), of(99, size * (rank + 1))
    group.alltoall_base(
        input_split_sizes=list(range(1, size + 1)),
        output_split_sizes=[rank + 1] * size,
        input=sent,
        output=received,
    ).wait()
    same(received[: rank + 1], of(0, len(sent)).split(list(range(1, size + 1)))[rank])
    with pytest.raises(TypeError):
        group.allreduce(data=x)


def test_calls_keep_their_order_whichever_are_waited_for(device, rank, size):
    x = torch.full((50_000,), float(rank), device=device)
    works = [dist.all_reduce(x, ReduceOp.MAX, async_op=True)]
    works += [dist.all_reduce(x, async_op=True) for _ in range(4)]
    dist.all_reduce(x)
    same(x, torch.full_like(x, (size - 1) * size**5))
    assert all(work.wait() for work in reversed(works))


def test_a_futures_callback_may_make_a_call_and_wait_for_it(device, size):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    tensors = [torch.ones(count, device=device) for count in range(1, 40)]
    futures = [dist.all_reduce(x, async_op=True).get_future().then(again) for x in tensors]
    same([future.wait() for future in futures], [torch.full_like(x, size**2) for x in tensors])


@pytest.mark.parametrize("late_rank", [0, 1])
def test_the_calls_of_a_callback_have_the_same_place_on_every_rank(rank, size, late_rank):
    """The futures have ended before the late rank adds its callbacks, but not on the others."""

    def start(x):
        return dist.all_reduce(x, async_op=True).get_future()

    def pause():
        time.sleep(0.05 if rank == late_rank else 0)

    tensors = [torch.full((4,), 10.0**power) for power in range(6)]
    pause()
    first, second = start(tensors[0]), start(tensors[1])
    pause()
    chained = first.then(lambda _: (second.wait(), start(tensors[2]).wait()))
    second.add_done_callback(lambda _: dist.all_reduce(tensors[3]))
    third = start(tensors[4])
    torch.futures.wait_all([third, chained.then(lambda _: start(tensors[5]).wait())])
    assert [x[0].item() for x in tensors] == [size * 10**power for power in range(6)]


def test_the_profiler_shows_each_call_with_its_shape():
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(2, 3))
    events = [one for one in profile.function_events if one.name == "userbuffers:all_reduce"]
    assert [one.input_shapes for one in events] == [[[2, 3]]]


BAD_CALLS = {
    "has 3 elements, but must have": lambda x: dist.all_gather_into_tensor(x[:3], x),
    "has the dtype torch.int32": lambda x: dist.reduce_scatter_tensor(x, x.int()),
    "must have one for each of": lambda x: dist.all_gather([x], x),
    "cannot be split evenly": lambda x: dist.all_to_all_single(x.clone(), x),
    "BAND does not take the dtype torch.float32": lambda x: dist.all_reduce(x, ReduceOp.BAND),
    "has the dtype torch.int16": lambda x: dist.all_reduce(x.short()),
}


@pytest.mark.parametrize("complaint", BAD_CALLS)
def test_a_bad_call_on_all_ranks_names_its_cause_and_loses_nothing(device, size, complaint):
    x = torch.ones(7, device=device)
    with pytest.raises(dist.DistBackendError, match=complaint) as caught:
        BAD_CALLS[complaint](x)
    assert caught.value.code == userbuffers.ErrorCode.INVALID_ARGUMENT
    dist.all_reduce(x)
    same(x, torch.full_like(x, size))
