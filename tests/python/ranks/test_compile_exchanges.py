"""All-to-all, sends and receives, and the exchange for experts, under torch.compile."""

import pytest
import torch
from experts import CAPACITY, EXPERTS, HIDDEN, TOP_K, expected_of_layer, layer, own_tokens
from support import assert_same, noise, ops, parts, steps_of, total
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx


@pytest.fixture(autouse=True)
def plain_cpp():
    """Probing the CPU's vector instructions would take Inductor far longer than all these tests."""
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        yield


def calls_in(code):
    return [step for step in steps_of(code) if hasattr(ops, step)]


def test_a_layer_of_experts_compiles_once_for_every_number_of_tokens(manager):
    group = manager.split(0, -manager.rank, name="ep")
    compiled = torch.compile(lambda x, ids: layer(group, x, ids), fullgraph=True, dynamic=True)
    for step, tokens in enumerate([5, 2 + group.rank, CAPACITY]):
        x, ids = own_tokens(group, tokens, step)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            seen = compiled(x.to(group.device), ids.to(group.device))
        assert_same(seen, expected_of_layer(x, ids, group.world_size))


def test_the_compiler_neither_drops_merges_nor_swaps_exchanges(manager, peers):
    """Rank 0 is compiled, and most results are unused. Its peers make the same calls eagerly."""
    rank, ranks = manager.rank, manager.world_size
    ones, size = [1] * ranks, manager.routing_size(EXPERTS, CAPACITY, TOP_K)

    def program(x, ids):
        ops.all_to_all(x[:ranks])
        ops.all_to_all_v_out(x[:0], x.new_empty(0, HIDDEN), [0] * ranks, [0] * ranks)
        ops.all_gather_v(x[:1], ones)
        ops.reduce_scatter_v(x[:ranks], ones, rank)
        ops.dispatch([x], ids, EXPERTS, CAPACITY, ranks)
        rows, routing = x.new_empty(ranks * CAPACITY, HIDDEN), ids.new_empty(size)
        ops.dispatch_out([x], ids, [rows], ids.new_empty(len(rows), TOP_K), routing, EXPERTS)
        ops.combine(rows, routing, ids, EXPERTS)
        ops.send_recv([], [], [], [])
        ops.all_gather(x + x, ranks)
        halves = x.new_zeros(2, *x.shape)
        if rank == 0:
            ops.send(x, 1)
            ops.send(x, 1)
            ops.send_recv([x], [1], [], [])
            ops.recv(x.shape, x.dtype, 1)
            ops.recv_out(torch.empty_like(x), 1)
            ops.send_recv([], [], [halves[1], halves[0]], [1, 1])
        elif rank == 1:
            received = [ops.recv(x.shape, x.dtype, 0) for _ in range(3)]
            for factor in range(4):
                ops.send(sum(received) * factor, 0)
        return halves

    x, ids = (one.to(manager.device) for one in own_tokens(manager, CAPACITY, 0))
    if rank != 0:
        program(x, ids)
        return
    halves, [code] = run_and_get_code(torch.compile(program, fullgraph=True), x, ids)
    assert_same(halves, torch.stack([(x + x + x) * 3, (x + x + x) * 2]))
    assert calls_in(code) == [
        *["all_to_all", "all_to_all_v_out", "all_gather_v", "reduce_scatter_v"],
        *["dispatch", "dispatch_out", "combine", "send_recv", "all_gather"],
        *["send", "send", "send_recv", "recv", "recv_out", "send_recv"],
    ]


def test_inductor_keeps_the_order_where_another_would_save_memory(manager):
    own, ranks = [manager.rank] * 2, manager.world_size

    def program(x, ids):
        (rows, _), _, routing = ops.dispatch([x, x + x], ids, EXPERTS, 8, ranks)
        halves = x.new_zeros(2, *x.shape)
        ops.send_recv([x, -x], own, [halves[1], halves[0]], own)
        ops.dispatch([x], ids, EXPERTS, 8, ranks)
        return ops.combine(rows, routing, ids, EXPERTS), halves

    x, ids = (one.to(manager.device) for one in own_tokens(manager, 4, 0))
    _, [code] = run_and_get_code(torch.compile(program, fullgraph=True, dynamic=True), x, ids)
    assert calls_in(code) == ["dispatch", "send_recv", "dispatch", "combine"]


def test_outputs_that_are_views_get_their_own_rows_under_dynamic_shapes(manager):
    own = [manager.rank] * 3

    def program(x, given):
        made = x.new_zeros(2, *x.shape)
        ops.send_recv([x, x + x, x], own, [given[1], given[0], made[1]], own)
        return made

    x = noise((3, 5), 0).to(manager.device)
    whole, zeros = x.new_zeros(4, 3, 5), torch.zeros_like(x)
    made = torch.compile(program, fullgraph=True, dynamic=True)(x, whole[1:3])
    assert_same(made, torch.stack([zeros, x]))
    assert_same(whole, torch.stack([zeros, x + x, x, zeros]))


def test_uneven_sizes_compile_once(manager):
    rank, ranks = manager.rank, manager.world_size

    def program(x, sizes):
        part = ops.reduce_scatter_v(x, sizes, rank)
        copies = ops.all_to_all_v(part.repeat(ranks, 1), [sizes[rank]] * ranks, sizes)
        return copies, ops.all_gather_v(part, sizes)

    compiled = torch.compile(program, fullgraph=True, dynamic=True, backend="aot_eager")
    for step in range(3):
        sizes = [2 + step + 3 * other for other in range(ranks)]
        inputs = parts((sum(sizes), 50))
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            results = compiled(inputs[rank].to(manager.device), sizes)
        for seen in results:
            assert_same(seen, total(inputs))


def test_requests_break_the_graph_and_say_why_where_that_is_not_allowed(manager):
    after, before = ((manager.rank + step) % manager.world_size for step in (1, -1))

    def program(x):
        output = torch.empty_like(x)
        sending, receiving = manager.isend(x * 2, after), manager.irecv(output, before)
        meanwhile = x + 1
        manager.wait([sending])
        receiving.wait()
        return output + meanwhile

    x = noise(100, manager.rank)
    with pytest.raises(RuntimeError, match="cannot compile isend, irecv or wait"):
        torch.compile(program, fullgraph=True, backend="aot_eager")(x.to(manager.device))
    with pytest.raises(RuntimeError, match="cannot compile isend, irecv or wait"):
        make_fx(program, tracing_mode="fake")(x.to(manager.device))
    compiled = torch.compile(program, backend="aot_eager")
    for _ in range(2):
        assert_same(compiled(x.to(manager.device)), noise(100, before) * 2 + (x + 1))
