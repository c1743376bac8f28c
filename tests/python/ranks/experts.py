"""Steps of a mixture of experts that every rank can work out for every rank, in plain PyTorch."""

import torch
from support import assert_same, noise, ops

EXPERTS, TOP_K, CAPACITY, HIDDEN = 7, 3, 6, 40


def random_ids(tokens, seed, dtype=torch.int64):
    """Some are -1, and some repeat."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-1, EXPERTS, (tokens, TOP_K), generator=generator, dtype=dtype)


def goes_to(ids, rank, ranks):
    """For each token, whether `rank` has one of its experts."""
    return torch.isin(ids, torch.arange(EXPERTS).tensor_split(ranks)[rank]).any(-1)


def assert_dispatched(group, received, received_ids, payloads, ids):
    """`ids` and each of `payloads` have an entry for each rank."""
    expected_ids = torch.full((group.world_size * CAPACITY, TOP_K), -1, dtype=ids[0].dtype)
    for source, own_ids in enumerate(ids):
        tokens = goes_to(own_ids, group.rank, group.world_size).nonzero().flatten()
        rows = source * CAPACITY + tokens
        expected_ids[rows] = own_ids[tokens]
        for seen, sent in zip(received, payloads, strict=True):
            assert len(seen) == len(expected_ids)
            assert_same(seen.cpu()[rows], sent[source][tokens])
    assert_same(received_ids, expected_ids)


def run_experts(rows, ids, rank):
    """Each rank multiplies by a factor of its own. Rows that hold no token become NaN."""
    return torch.where((ids >= 0).any(-1, keepdim=True), rows * (rank + 2), torch.nan)


def layer(group, x, ids):
    named = {"group_name": group.name}
    [rows], row_ids, routing = ops.dispatch([x], ids, EXPERTS, CAPACITY, group.world_size, **named)
    return ops.combine(run_experts(rows, row_ids, group.rank), routing, ids, EXPERTS, **named)


def expected_of_layer(x, ids, ranks):
    """In fp32 and rank order, rounded once."""
    total = torch.zeros(x.shape)
    for rank in range(ranks):
        total += torch.where(goes_to(ids, rank, ranks)[:, None], x * (rank + 2), 0)
    return total.to(x.dtype)


def own_tokens(group, tokens, step, dtype=torch.float32):
    seed = 100 * step + group.rank
    return noise((tokens, HIDDEN), seed, dtype), random_ids(tokens, seed)
