"""All-to-all, and the collectives whose parts differ in size."""

import pytest
import torch
from support import assert_same, in_heap, mismatch_of, noise, ops, parts, total

TYPES = [torch.bfloat16, torch.int16, torch.complex64]


def size_lists(ranks):
    """Uneven parts, one rank with everything, and nothing at all."""
    return [[3 * rank % 5 + 1 for rank in range(ranks)], [0] * (ranks - 1) + [9000], [0] * ranks]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_all_to_all_gives_each_rank_its_part_of_every_input(manager, dtype):
    for rows in [0, 2, 9000]:
        inputs = parts((rows * manager.world_size, 7), dtype)
        own = slice(rows * manager.rank, rows * (manager.rank + 1))
        expected = torch.cat([one[own] for one in inputs])
        mine = inputs[manager.rank].to(manager.device)
        assert_same(ops.all_to_all(in_heap(mine) if manager.rank % 2 else mine), expected)
        output = torch.empty_like(mine)
        ops.all_to_all_out(mine.t().contiguous().t(), output)
        assert_same(output, expected)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_all_to_all_v_takes_a_size_for_each_pair_of_ranks(manager, dtype):
    ranks, rank = range(manager.world_size), manager.rank

    def message(source, target):
        return noise(((source + 2 * target) % 3 * 700, 2, 3), 10 * source + target, dtype)

    sent, received = [message(rank, to) for to in ranks], [message(by, rank) for by in ranks]
    sizes = [len(one) for one in sent], [len(one) for one in received]
    mine, expected = torch.cat(sent).to(manager.device), torch.cat(received)
    assert_same(ops.all_to_all_v(mine, *sizes), expected)
    output = torch.empty_like(expected, device=manager.device)
    ops.all_to_all_v_out(in_heap(mine), output, *sizes)
    assert_same(output, expected)


def test_sizes_that_a_sender_and_a_receiver_disagree_on_are_a_mismatch(start, device, peers):
    manager = start(device)
    others = [0] * (manager.world_size - 2)
    send_sizes = [0, 3 if manager.rank == 0 else 0, *others]
    recv_sizes = [5 if manager.rank == 1 else 0, 0, *others]
    x = torch.ones(sum(send_sizes), device=device)
    message = mismatch_of(manager, lambda: ops.all_to_all_v(x, send_sizes, recv_sizes))
    assert all(words in message for words in ["rank 0", "rank 1", "3", "5"]), message


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_all_gather_v_joins_parts_of_any_sizes(manager, dtype):
    for sizes in size_lists(manager.world_size):
        whole = noise((sum(sizes), 5), 0, dtype)
        mine = whole.split(sizes)[manager.rank].to(manager.device)
        assert_same(ops.all_gather_v(mine, sizes), whole)
        output = torch.empty_like(whole, device=manager.device)
        ops.all_gather_v_out(output.split(sizes)[manager.rank].copy_(mine), output, sizes)
        assert_same(output, whole)


def test_reduce_scatter_v_gives_each_rank_its_rows_of_the_sum(manager):
    rank = manager.rank
    for sizes in size_lists(manager.world_size):
        inputs = parts((sum(sizes), 5), torch.bfloat16)
        mine = in_heap(inputs[rank])
        assert_same(ops.reduce_scatter_v(mine, sizes, rank), total(inputs).split(sizes)[rank])
        own = mine.split(sizes)[rank]
        ops.reduce_scatter_v_out(mine, own, sizes, "max")
        assert_same(own, torch.stack(inputs).amax(0).split(sizes)[rank])
