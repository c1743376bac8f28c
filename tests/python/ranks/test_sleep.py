"""A manager gives its memory back, and takes it again."""

import pytest
import torch
import torch.distributed as dist
from support import assert_same, error_of, in_heap, ops, parts, total

import userbuffers
from userbuffers import ErrorCode


def test_tensors_and_sub_groups_outlive_a_sleep(manager):
    inputs = parts((300, 1000))
    mine = in_heap(inputs[manager.rank])
    manager.split(0, name="all")
    for _ in range(2):
        manager.suspend()
        manager.suspend()
        manager.resume()
        manager.resume()
        assert_same(ops.all_reduce(mine), total(inputs))
        assert_same(ops.all_reduce(mine, group_name="all"), total(inputs))


def test_discarded_contents_are_gone_and_their_tensors_can_be_filled_anew(manager):
    inputs = parts((300, 1000))
    mine = in_heap(inputs[manager.rank])
    manager.suspend(keep_contents=False)
    manager.resume()
    if manager.device.type == "cpu":  # New memory of a GPU may hold anything.
        assert not mine.any()
    assert_same(ops.all_reduce(mine.copy_(inputs[manager.rank])), total(inputs))


def test_calls_are_refused_during_a_sleep_and_leave_no_trace(manager):
    ones = torch.ones(4, device=manager.device)
    manager.suspend()
    with pytest.raises(RuntimeError, match="asleep"):
        ops.all_reduce(ones)
    assert error_of(manager.reserve, "2M").code == ErrorCode.INVALID_STATE
    assert error_of(manager.split, 0, name="late").code == ErrorCode.INVALID_STATE
    assert manager.is_asleep
    manager.resume()
    assert not manager.is_asleep
    assert ops.all_reduce(ones).tolist() == [manager.world_size] * 4


def test_a_strided_tensor_in_a_sleeping_heap_is_refused_before_it_is_read(manager):
    strided = in_heap(torch.ones(8))[::2]
    result = torch.zeros(4, device=manager.device)
    weight = torch.ones(2, 4, device=manager.device)
    manager.suspend()
    with pytest.raises(RuntimeError, match="asleep"):
        ops.all_reduce_out(strided, result)
    with pytest.raises(RuntimeError, match="asleep"):
        ops.all_reduce(strided)
    with torch.autocast(manager.device.type), pytest.raises(RuntimeError, match="asleep"):
        ops.linear(strided, weight)
    manager.resume()
    assert ops.all_reduce(strided).tolist() == [manager.world_size] * 4


def test_another_manager_refuses_a_tensor_in_a_sleeping_heap(start, device):
    sleeper, awake = start(device), start(device, name="awake")
    ones = in_heap(torch.ones(8))
    sleeper.suspend()
    for tensor in (ones, ones[::2]):
        with pytest.raises(RuntimeError, match="input is in the heap of a manager that is asleep"):
            ops.all_reduce(tensor, group_name="awake")
    weight = torch.ones(2, 8, device=awake.device)
    with torch.autocast(awake.device.type), pytest.raises(RuntimeError, match="input is in the"):
        ops.linear(ones, weight, group_name="awake")
    sleeper.resume()
    assert ops.all_reduce(ones, group_name="awake").tolist() == [awake.world_size] * 8


def test_a_tensor_is_still_refused_once_its_manager_has_ended_asleep(start, device):
    sleeper, _ = start(device), start(device, name="awake")
    strided = in_heap(torch.ones(8))[::2]
    sleeper.suspend()
    dist.barrier()
    userbuffers.finalize()
    with pytest.raises(RuntimeError, match="input is in the heap of a manager that is asleep"):
        ops.all_reduce(strided, group_name="awake")


def test_an_open_request_keeps_every_rank_awake(manager, peers):
    ones = torch.ones(4, device=manager.device)
    request = manager.isend(ones, 1) if manager.rank == 0 else None
    error = error_of(manager.suspend)
    assert error.code == ErrorCode.INVALID_STATE
    assert "rank 0 has a request" in str(error)
    if manager.rank == 1:
        request = manager.irecv(ones.zero_(), 0)
    if request:
        request.wait()
    assert ops.all_reduce(ones).tolist() == [manager.world_size] * 4


def test_a_manager_can_end_in_its_sleep(start, device):
    manager = start(device)
    manager.suspend()
    dist.barrier()
    userbuffers.finalize()
    assert "finalized" in str(error_of(manager.resume))


@pytest.mark.parametrize("keep_contents", [True, False])
def test_a_graph_outlives_a_sleep(gpu_manager, keep_contents):
    given = torch.zeros(300, 1000, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with torch.cuda.use_mem_pool(gpu_manager.mem_pool):
            partial = given.clone()
        result = ops.all_reduce(partial)
    for seed in range(3):
        inputs = parts(given.shape, seed=seed)
        given.copy_(inputs[gpu_manager.rank])
        graph.replay()
        assert_same(result, total(inputs))
        gpu_manager.suspend(keep_contents)
        gpu_manager.resume()
