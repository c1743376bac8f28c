"""Sub-groups, which share their manager's heap."""

import pickle
import queue

import pytest
import torch
import torch.distributed as dist
from support import assert_same, error_of, in_heap, ops, parts, total

import userbuffers
from userbuffers import ErrorCode


def test_split_orders_the_ranks_of_a_color_by_their_keys(manager):
    rank, ranks = manager.rank, range(manager.world_size)
    backwards = manager.split(0, -rank, name="backwards")
    assert backwards.world_ranks == tuple(reversed(ranks))
    half = backwards.split(rank % 2, name="half")
    members = tuple(other for other in reversed(ranks) if other % 2 == rank % 2)
    assert (half.world_ranks, half.world_size) == (members, len(members))
    assert (half.rank, half.name, half.device) == (members.index(rank), "half", manager.device)
    assert half.manager is manager
    assert userbuffers.get_group("half") is half

    mine = torch.tensor([rank], device=manager.device)
    assert tuple(ops.all_gather(mine, len(members), group_name="half").tolist()) == members


@pytest.mark.parametrize("none", [None, -1])
def test_a_rank_without_a_color_gets_no_group(manager, none):
    others = manager.split(none if manager.rank == 0 else 7, name="others")
    assert userbuffers.is_initialized("others") == (manager.rank != 0)
    if manager.rank == 0:
        assert others is None
    else:
        assert others.world_ranks == tuple(range(1, manager.world_size))
    ops.barrier()


def test_only_its_members_make_a_group_from_a_list_and_groups_may_overlap(manager):
    inputs = parts((1000,))
    mine = inputs[manager.rank].to(manager.device)
    pairs = [[first + 1, first] for first in range(manager.world_size - 1)]
    own = [pair for pair in [*pairs, [manager.rank]] if manager.rank in pair]
    groups = [manager.sub_group(members, name=str(members)) for members in own]
    for group, members in zip(groups, own, strict=True):
        assert group.world_ranks == tuple(members)
        assert_same(ops.broadcast(mine, 0, group_name=group.name), inputs[members[0]])


def test_one_tensor_of_the_heap_serves_every_group_in_place(manager):
    half = manager.split(manager.rank // 2, name="half")
    inputs, staged = parts((300_000,)), manager.usage().staged_calls
    mine = in_heap(inputs[manager.rank], "half")
    result = ops.all_reduce(mine, group_name="half")
    assert_same(result, total([inputs[rank] for rank in half.world_ranks]))
    assert_same(ops.all_reduce(mine), total(inputs))
    assert manager.find(mine) is not None
    assert manager.find(result) is not None
    assert manager.usage().staged_calls == staged


def test_operators_number_the_ranks_within_their_group(manager):
    group = manager.sub_group(reversed(range(manager.world_size)), name="backwards")
    named, rank, ranks = {"group_name": "backwards"}, group.rank, group.world_size
    inputs = parts((ranks, 8))[::-1]
    mine = inputs[rank].to(manager.device)
    assert_same(ops.scatter(mine, ranks, 0, **named)[0], inputs[0][rank])
    assert_same(ops.all_to_all(mine, **named), torch.stack(inputs)[:, rank])
    assert_same(ops.reduce_scatter_v(mine, [1] * ranks, rank, **named)[0], total(inputs)[rank])
    shard = inputs[0].t()[group.owned_rows(8)].to(manager.device)
    assert_same(ops.all_gather_rows(shard, 8, **named), inputs[0].t())

    received = torch.empty_like(mine)
    ops.send_recv([mine], [(rank + 1) % ranks], [received], [(rank - 1) % ranks], **named)
    assert_same(received, inputs[rank - 1])

    first_expert = torch.zeros(1, 1, dtype=torch.int32, device=manager.device)
    _, ids, _ = ops.dispatch([], first_expert, ranks, 1, ranks, **named)
    assert ids.flatten().tolist() == [0 if rank == 0 else -1] * ranks


def test_a_sub_group_ends_alone_or_with_its_manager(start, device):
    manager = start(device)
    first, second = manager.split(0, name="first"), manager.split(0, name="second")
    assert error_of(manager.split, 0, name="first").code == ErrorCode.INVALID_STATE
    assert "get_group" in str(error_of(userbuffers.get_instance, "first"))
    userbuffers.finalize("first")
    assert "sub-group has been finalized" in str(error_of(first.check))
    ops.barrier(group_name="second")
    second.synchronize()

    userbuffers.finalize()
    assert not userbuffers.is_initialized("second")
    assert error_of(second.check).code == ErrorCode.INVALID_STATE
    assert start(device).split(0, name="second").world_size == manager.world_size


def test_a_bad_argument_is_named_and_leaves_no_group(manager):
    rank, ranks = manager.rank, manager.world_size
    for call, words in [
        (lambda: manager.split(1 << 32, name="new"), "color is 4294967296"),
        (lambda: manager.split(0, 0.5, name="new"), "key is 0.5"),
        (lambda: manager.split(0, name=None), "name is None"),
        (lambda: manager.split(0, name="new", timeout="soon"), "timeout is"),
        (lambda: manager.sub_group([rank, "1"], name="new"), "ranks[1] is '1'"),
        (lambda: manager.sub_group([rank, rank], name="new"), str(rank)),
        (lambda: manager.sub_group([rank, ranks], name="new"), str(ranks)),
        (lambda: manager.sub_group([], name="new"), "rank"),
    ]:
        error = error_of(call)
        assert (error.code, words in str(error)) == (ErrorCode.INVALID_ARGUMENT, True), error
    assert not userbuffers.is_initialized("new")
    assert manager.split(0, name="new").world_size == ranks


def test_a_split_that_one_rank_refuses_raises_on_all(manager):
    backwards = manager.split(0, -manager.rank, name="backwards")
    error = error_of(backwards.split, 0, name="backwards" if manager.rank == 0 else "new")
    assert "the sub-group 'backwards' exists already" in str(error)
    assert (error.code, error.rank) == (ErrorCode.INVALID_STATE, 0)
    assert error.group_rank == manager.world_size - 1
    assert backwards.split(0, name="new").world_ranks == backwards.world_ranks


def test_an_error_has_the_rank_in_the_world_and_in_the_group(start, device, peers):
    errors = queue.Queue()
    manager = start(device, on_error=errors.put)
    group = manager.split(0, -manager.rank, name="backwards")
    dist.barrier()
    if manager.rank == 0:
        group.abort("out of tokens")

    def wait():
        ops.barrier(group_name="backwards")
        group.synchronize()

    with pytest.raises(RuntimeError, match="out of tokens"):
        wait()
    error = pickle.loads(pickle.dumps(error_of(group.check)))
    assert (error.code, error.rank) == (ErrorCode.ABORTED, 0)
    assert error.group_rank == manager.world_size - 1
    heard = errors.get(timeout=60)
    assert (heard.rank, heard.group_rank) == (0, 0)
    dist.barrier()


def test_a_sub_group_has_a_time_out_of_its_own(start, peers):
    manager = start("cpu")
    dist.barrier()
    group = manager.split(0, -manager.rank, name="backwards", timeout=2)
    if manager.rank != 0:
        with pytest.raises(RuntimeError, match="timed out"):
            ops.barrier(group_name="backwards")
        error = error_of(group.check)
        assert (error.rank, error.group_rank) == (0, manager.world_size - 1)
    dist.barrier()
