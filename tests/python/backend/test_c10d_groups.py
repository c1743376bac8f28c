import datetime
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import userbuffers

ops = torch.ops.userbuffers


def sum_of_ranks(group, device):
    x = torch.tensor([dist.get_rank()], device=device)
    dist.all_reduce(x, group=group)
    return int(x)


def test_seven_groups_and_their_operators_share_the_worlds_heap(device, rank, size):
    manager = userbuffers.group_of(device=device).manager
    lists = [list(range(first % 2, size)) for first in range(7)]
    groups = [dist.new_group(ranks) for ranks in lists]
    for ranks, group in zip(lists, groups, strict=True):
        if rank in ranks:
            assert sum_of_ranks(group, device) == sum(ranks)
            ours = userbuffers.group_of(group, device)
            assert (ours.manager, ours.world_ranks) == (manager, tuple(ranks))
            x = ops.create_userbuffers_tensor((2,), torch.float32, ours.name).fill_(1)
            assert ops.all_reduce(x, group_name=ours.name).tolist() == [len(ranks)] * 2
        dist.destroy_process_group(group)
    assert sum_of_ranks(None, device) == sum(range(size))


def test_only_the_members_make_a_group_with_local_synchronization(device, rank):
    ranks = [0, 1] if rank < 2 else [rank]  # All ranks must make equally many groups.
    group = dist.new_group(ranks, use_local_synchronization=True)
    assert sum_of_ranks(group, device) == sum(ranks)
    dist.destroy_process_group(group)


def test_split_group(monkeypatch, device, rank, size):
    """Older releases split only where there is a GPU, and the world is bound to it."""
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    world, lists = dist.group.WORLD, [[0], list(range(1, size))]
    world.bound_device_id = torch.device("cuda", device.index or 0)
    try:
        group = dist.split_group(split_ranks=lists)
        dist.destroy_process_group(dist.new_group([0], backend="gloo"))  # It must not split ours.
    finally:
        world.bound_device_id = None
    ranks = lists[min(rank, 1)]
    assert dist.get_process_group_ranks(group) == ranks
    assert sum_of_ranks(group, device) == sum(ranks)
    assert userbuffers.group_of(group, device).manager is userbuffers.group_of(None, device).manager
    dist.destroy_process_group(group)


def test_destroying_a_group_lets_its_calls_end_and_refuses_later_ones(size):
    group, x = dist.new_group(), torch.ones(1 << 20)
    dist.all_reduce(x, group=group, async_op=True)
    dist.destroy_process_group(group)
    assert torch.equal(x, torch.full_like(x, size))
    with pytest.raises(dist.DistBackendError, match="has been destroyed"):
        group.allreduce([x])


def test_a_groups_time_out_can_be_raised_as_trainers_do_it(device, rank, size):
    group = dist.new_group()
    sum_of_ranks(group, device)
    group.set_timeout(datetime.timedelta(seconds=0.1))
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=60), group)
    assert group._get_backend(device).options._timeout.seconds == 60
    time.sleep(0.5 if rank == 1 else 0)
    assert sum_of_ranks(group, device) == sum(range(size))
    dist.destroy_process_group(group)


def test_a_manager_of_ones_own_starts_from_such_a_group(device, size):
    manager = userbuffers.initialize(name="own", device=device, heap_size="2M", log="off")
    assert ops.all_reduce(torch.ones(1, device=device), group_name="own").item() == size
    assert manager is not userbuffers.group_of(device=device).manager
    userbuffers.finalize("own")


def test_a_tensor_in_a_sleeping_heap_is_refused_before_it_is_copied(device, size):
    manager = userbuffers.initialize(name="own", device=device, heap_size="2M", log="off")
    strided = ops.create_userbuffers_tensor((8,), torch.float32, "own").fill_(1)[::2]
    manager.suspend()
    with pytest.raises(dist.DistBackendError, match="asleep"):
        dist.all_reduce(strided)
    manager.resume()
    dist.all_reduce(strided)
    assert strided.tolist() == [size] * 4
    userbuffers.finalize("own")


def test_group_of_refuses_a_group_of_another_backend(gloo):
    with pytest.raises(userbuffers.Error, match="must have the backend 'userbuffers'"):
        userbuffers.group_of(gloo)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_collectives_compile_into_one_graph(device, rank, size):
    def step(x, group):
        x = x + 1
        dist.all_reduce(x, group=group)
        whole = functional.all_gather_tensor(x * 2, 0, group) + 1
        swapped = functional.all_to_all_single(whole, None, None, group)
        return functional.reduce_scatter_tensor(swapped - 1, "sum", 0, group) / size

    x = torch.full((4,), float(rank), device=device)
    expected = torch.full_like(x, size * (size + 1))
    for function in [step, torch.compile(step, fullgraph=True)]:
        assert torch.equal(function(x, dist.group.WORLD), expected)


def test_the_gather_into_a_given_tensor_that_inductor_emits(device, gloo, rank, size):
    operators = torch.ops._c10d_functional
    for group, place in [(dist.group.WORLD, device), (gloo, "cpu")]:
        x, whole = torch.tensor([rank], device=place), torch.full((size,), -1, device=place)
        operators.all_gather_into_tensor_out(x, size, group.group_name, out=whole)
        assert operators.wait_tensor(whole).tolist() == list(range(size))


def test_the_result_of_a_functional_collective_can_go_into_another_call(call, device, size):
    x = functional.all_reduce(torch.ones(4, device=device), "sum", dist.group.WORLD)
    call(dist.all_reduce, x)
    assert x.tolist() == [size**2] * 4


def test_wait_tensor_waits_for_an_eager_call_that_is_allowed_into_a_graph(device, rank, size):
    x, y = torch.ones(2, device=device), torch.ones(2, device=device)
    time.sleep(0.3 if rank == 1 else 0)
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(x, async_op=True)
        assert functional.wait_tensor(x).tolist() == [size] * 2
        dist.all_reduce(x)
        assert functional.wait_tensor(x).tolist() == [size**2] * 2
        dist.all_reduce(y, async_op=True).wait()
        assert functional.all_reduce(y, "sum", dist.group.WORLD).tolist() == [size**2] * 2
        assert torch._C._distributed_c10d._get_work_registry_size() == 0


def test_a_call_that_is_allowed_into_a_graph_waits_for_no_other_call_on_its_storage(rank):
    both = torch.full((2, 4), float(rank))
    with functional.allow_inflight_collective_as_graph_input_ctx():
        if rank == 0:
            answer = dist.irecv(both[1], 1)
            dist.send(both[0], 1)
        if rank == 1:
            dist.recv(both[0], 0)
        dist.barrier()
        if rank == 0:
            answer.wait()
        if rank == 1:
            dist.send(both[1], 0)
        dist.all_reduce(both.to_sparse(), async_op=True).wait()
        assert torch._C._distributed_c10d._get_work_registry_size() == 0
    assert rank > 1 or both[:, 0].tolist() == [0, 1]
