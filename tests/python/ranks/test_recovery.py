"""A group forms again after a failure, with the same ranks or with a newcomer."""

import gc
import queue
import uuid

import pytest
import torch
import torch.distributed as dist
from support import assert_same, error_of, everyones, in_heap, mismatch_of, ops, parts, total

import userbuffers
from userbuffers import ErrorCode

SHAPE = (300, 1000)


@pytest.fixture
def store(peers):
    return dist.PrefixStore(everyones(uuid.uuid4().hex)[0], dist.group.WORLD.get_group_store())


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def disagree(manager):
    manager.synchronize()
    dist.barrier()  # Or the failure could reach a rank that is still in an earlier step.
    mismatch_of(manager, lambda: ops.all_reduce(torch.ones(4 + is_last(), device=manager.device)))


def replace_the_last_rank(manager):
    """Gives the manager that this rank has afterwards. The fixture `start` ends it by its name."""
    blueprint = manager.blueprint()
    manager.synchronize()
    dist.barrier()
    if not is_last():
        return manager
    userbuffers.finalize()
    return userbuffers.initialize_newcomer(
        blueprint, device=manager.device, heap_size="64M", timeout=120, log="off"
    )


@pytest.mark.parametrize("over", ["store", "world"])
def test_recovery_clears_each_failure_and_keeps_tensors_and_sub_groups(
    start, device, world, store, over
):
    errors = queue.Queue()
    manager = start(device, on_error=errors.put)
    inputs = parts(SHAPE)
    mine = in_heap(inputs[manager.rank])
    manager.split(0, name="old")
    for number in range(2):
        disagree(manager)
        assert errors.get(timeout=30).code == ErrorCode.MISMATCH
        manager.recover(store if over == "store" else world)
        manager.reserve("2M")
        manager.split(0, name=f"new {number}")
        for name in (None, "old", f"new {number}"):
            assert_same(ops.all_reduce(mine, group_name=name), total(inputs))
        assert errors.empty()


def test_a_recovery_that_times_out_names_the_late_rank_and_can_be_tried_again(manager, store):
    disagree(manager)
    if not is_last():
        error = error_of(manager.recover, store, timeout=1)
        assert (error.code, error.rank) == (ErrorCode.TIMEOUT, manager.world_size - 1)
    dist.barrier()
    manager.recover(store)
    assert ops.all_reduce(torch.ones(1, device=manager.device)).item() == manager.world_size


def test_a_recovery_names_its_own_rank_if_another_process_takes_that_number(manager):
    class Contested(dist.HashStore):
        def set(self, key, _value):
            super().set(key, "the token of another process")

    disagree(manager)
    error = error_of(manager.recover, Contested())
    assert (error.code, error.rank) == (ErrorCode.PEER_LOST, manager.rank)
    assert f"another process has come to the store as rank {manager.rank}" in str(error)
    manager.recover(dist.group.WORLD)
    assert ops.all_reduce(torch.ones(1, device=manager.device)).item() == manager.world_size


def test_a_recovery_with_a_bad_argument_changes_nothing(manager, store):
    assert error_of(manager.recover, "store").code == ErrorCode.INVALID_ARGUMENT
    assert error_of(manager.recover, store, timeout="soon").code == ErrorCode.INVALID_ARGUMENT
    manager.reserve("2M")
    assert ops.all_reduce(torch.ones(1, device=manager.device)).item() == manager.world_size


def test_an_old_request_is_refused_and_can_be_dropped(manager, store):
    buffer = in_heap(torch.zeros(1000))
    request = manager.irecv(buffer, (manager.rank + 1) % manager.world_size)
    dist.barrier()  # A rank that begins to recover fails the calls of its peers.
    manager.recover(store)
    assert not request.is_open
    assert "before a recovery" in str(error_of(request.wait))
    del request, buffer
    gc.collect()
    manager.synchronize()
    assert manager.usage().in_use == 0
    assert ops.all_reduce(torch.ones(1, device=manager.device)).item() == manager.world_size


def test_a_newcomer_warms_up_alone_and_then_joins_its_groups(start, device, store):
    def build(manager):
        group = manager.split(0, -manager.rank, name="reversed")
        mine = in_heap(inputs[manager.rank])
        for name in 10 * [None, "reversed"]:
            ops.all_reduce(mine, group_name=name)
        manager.synchronize()
        return group, mine

    inputs = [one.round() for one in parts(SHAPE)]
    manager = start(device)
    group, mine = build(manager)
    manager = replace_the_last_rank(manager)
    if is_last():
        group, mine = build(manager)
        assert error_of(manager.split, 0, name=None).code == ErrorCode.INVALID_ARGUMENT
    dist.barrier()  # The survivors have made no call meanwhile.
    manager.recover(store)
    assert group.rank == manager.world_size - 1 - manager.rank
    for name in (None, "reversed"):
        assert torch.equal(ops.all_reduce(mine, group_name=name).cpu(), total(inputs))
    error = error_of(manager.split, 0, name=None if is_last() else "later")
    assert error.rank == manager.world_size - 1


@pytest.mark.parametrize("blueprint", ["text", b"", b"not a blueprint"])
def test_a_bad_blueprint_is_refused(world, blueprint):
    error = error_of(userbuffers.initialize_newcomer, blueprint, device="cpu")
    assert error.code == ErrorCode.INVALID_ARGUMENT
    assert not userbuffers.is_initialized()


def test_the_graphs_of_survivors_fit_one_that_a_newcomer_has_captured_alone(start, gpu, store):
    def capture():
        graph = torch.cuda.CUDAGraph()
        partial = in_heap(given)
        with torch.cuda.graph(graph):
            result = ops.all_reduce(partial.copy_(given))
        graph.replay()
        return graph, partial, result

    given = torch.zeros(SHAPE, device=gpu)
    manager = start(gpu)
    captured = capture()
    manager = replace_the_last_rank(manager)
    if is_last():
        captured = capture()
    manager.recover(store)
    graph, _, result = captured
    for seed in range(3):
        inputs = parts(SHAPE, seed=seed)
        given.copy_(inputs[manager.rank])
        graph.replay()
        assert_same(result, total(inputs))
