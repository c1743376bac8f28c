import concurrent.futures
import re

import pytest
import torch
from support import assert_same, in_heap, noise, ops, parts, steps_of
from torch._inductor.utils import run_and_get_code

import userbuffers
from userbuffers._inductor import returning_no_heap_memory

HIDDEN = 256


def samples(manager):
    """Arguments for every operator."""

    def new(*shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype, device=manager.device)

    ranks = manager.world_size
    rows = 2 * ranks
    x = in_heap(parts((rows, HIDDEN))[manager.rank])
    weight, residual = (noise(shape, 9).to(manager.device) for shape in [HIDDEN, (rows, HIDDEN)])
    norm = (weight, 1e-5)
    scale = {"global_scale": new(1) + 2}
    own, twos = manager.rank, [2] * ranks
    # Each token goes to every rank, so that no row of a result is left as it was.
    ids = torch.arange(ranks, device=manager.device).repeat(2, 1)
    _, received_ids, routing = ops.dispatch([], ids, ranks, 2, ranks)
    experts = {"expert_rows": x, "row_indices": ids.int()}
    return [
        ("create_userbuffers_tensor", ((0, 3), torch.float16), {}),
        ("linear", (x, residual, new(rows)), {}),
        ("barrier", (), {"tag": 3}),
        ("all_reduce", (x, "max"), {}),
        ("all_reduce_out", (x, new(rows, HIDDEN)), {}),
        ("reduce_scatter", (x, ranks), {}),
        ("reduce_scatter_out", (x, new(2, HIDDEN)), {}),
        ("all_gather", (x, ranks), {}),
        ("all_gather_out", (x, new(rows * ranks, HIDDEN)), {}),
        ("all_gather_rows", (x, rows * ranks), {}),
        ("all_gather_rows_out", (x, new(rows * ranks, HIDDEN), rows * ranks), {}),
        ("reduce", (x, 0), {}),
        ("reduce_out", (x, new(rows, HIDDEN), 0, "min"), {}),
        ("gather", (x, ranks, 0), {}),
        ("gather_out", (x, new(rows * ranks, HIDDEN), 0), {}),
        ("scatter", (x, ranks, 0), {}),
        ("scatter_out", (x, new(2, HIDDEN), 0), {}),
        ("broadcast", (x, 0), {}),
        ("broadcast_out", (x, new(rows, HIDDEN), 0), {}),
        ("all_reduce", (x, "premul_sum"), {"scale": 0.5}),
        ("all_to_all", (x,), {}),
        ("all_to_all_out", (x, new(rows, HIDDEN)), {}),
        ("all_to_all_v", (x, twos, twos), {}),
        ("all_to_all_v_out", (x, new(rows, HIDDEN), twos, twos), {}),
        ("all_gather_v", (x[:2], twos), {}),
        ("all_gather_v_out", (x[:2], new(rows, HIDDEN), twos), {}),
        ("reduce_scatter_v", (x, twos, own), {}),
        ("reduce_scatter_v_out", (x, new(2, HIDDEN), twos), {}),
        ("send_recv", ([x], [own], [new(rows, HIDDEN)], [own]), {}),
        ("dispatch", ([x[:2], ids], ids, ranks, 2, ranks), {}),
        (
            "dispatch_out",
            ([x[:2]], ids, [new(rows, HIDDEN)], received_ids, routing.clone(), ranks),
            {},
        ),
        ("combine", (x, routing, ids, ranks), {}),
        ("combine_out", (x, new(2, HIDDEN), routing, ids, ranks), {}),
        ("all_reduce_rms_norm", (x, *norm), {}),
        ("all_reduce_rms_norm", (x, *norm, residual[:2]), {"sharded_residual": True}),
        ("all_reduce_rms_norm_out", (x, new(rows, HIDDEN), *norm, residual, new(rows, HIDDEN)), {}),
        ("all_reduce_rms_norm_quantize", (x, *norm, "fp8_static"), scale),
        ("all_reduce_rms_norm_quantize", (x, *norm, "fp8_per_token", residual), {}),
        ("all_reduce_rms_norm_quantize", (x, *norm, "fp8_per_group"), {}),
        (
            "all_reduce_rms_norm_quantize",
            (x, *norm, "fp8_per_group"),
            {"scale_layout": "column_major"},
        ),
        ("all_reduce_rms_norm_quantize", (x, *norm, "nvfp4"), scale),
        (
            "all_reduce_rms_norm_quantize",
            (x, *norm, "nvfp4"),
            {"scale_layout": "swizzled", **scale},
        ),
        (
            "all_reduce_rms_norm_quantize_out",
            (
                x,
                new(rows, HIDDEN, dtype=torch.uint8),  # opcheck cannot compare FP8 arguments.
                new(rows, 1),
                *norm,
                "fp8_per_token",
            ),
            {"residual_out": new(rows, HIDDEN), "output": new(rows, HIDDEN)},
        ),
        ("all_reduce_rms_norm_quantize", (x, *norm, "fp8_per_group"), {"scale_layout": "packed"}),
        ("all_reduce_rms_norm_extended", (x, *norm), {"pre_weight": weight}),
        ("all_reduce_rms_norm_extended_out", (None, new(2, HIDDEN), *norm), experts),
        ("all_reduce_rms_norm_quantize_extended", (None, *norm, "fp8_per_token"), experts),
        (
            "all_reduce_rms_norm_quantize_extended_out",
            (None, new(2, HIDDEN, dtype=torch.uint8), new(2, 8, dtype=torch.uint8), *norm, "mxfp8"),
            {"output": new(2, HIDDEN), **experts},
        ),
    ]


def test_every_operator_passes_opcheck(manager):
    # These need a peer that makes another call. test_compile_exchanges.py compiles them.
    checked = {f"userbuffers::{name}" for name in ["send", "recv", "recv_out"]}
    for name, arguments, keywords in samples(manager):
        # One check compares the results of two calls, but no two dispatches have the same routing.
        checks = {"test_utils": ["test_schema", "test_faketensor"]} if name == "dispatch" else {}
        torch.library.opcheck(getattr(ops, name).default, arguments, keywords, **checks)
        checked.add(f"userbuffers::{name}")
    assert checked == {
        name
        for name in torch._C._dispatch_get_all_op_names()
        if re.match("userbuffers::[^_]", name)
    }


def layers(x, residual, matrix, weight):
    x, residual = ops.all_reduce_rms_norm(ops.linear(x, matrix), weight, 1e-5, residual)
    partial = ops.linear(x, matrix)
    ops.all_reduce_rms_norm_out(partial, partial, weight, 1e-5, residual, residual)
    partial = ops.linear(partial, matrix)
    ops.all_reduce_out(partial, partial)
    return partial, residual


def layer_inputs(manager, rows, seed=0):
    own = noise((HIDDEN, HIDDEN), manager.rank) / 16
    tensors = noise((rows, HIDDEN), seed), noise((rows, HIDDEN), 1), own, noise(HIDDEN, 2)
    return [tensor.to(manager.device) for tensor in tensors]


def test_compiled_layers_add_no_copy_at_any_batch_size(manager):
    compiled = torch.compile(layers, fullgraph=True, dynamic=True)
    _, [code] = run_and_get_code(compiled, *layer_inputs(manager, 5))
    assert [step for step in steps_of(code) if step != "linear"] == [
        "all_reduce_rms_norm",
        "all_reduce_rms_norm_out",
        "all_reduce_out",
    ]
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in [5, 3000]:
            inputs = layer_inputs(manager, rows)
            for seen, expected in zip(compiled(*inputs), layers(*inputs), strict=True):
                assert_same(seen, expected)
    assert manager.usage().staged_calls == 0


def test_the_compiler_neither_drops_merges_nor_swaps_calls(start, device):
    manager = start(device, name="tp")
    ranks = manager.world_size

    def program(x):
        first = ops.create_userbuffers_tensor(x.shape, x.dtype, "tp")
        second = ops.create_userbuffers_tensor(x.shape, x.dtype, "tp")
        ops.broadcast(x, 0, group_name="tp")
        ops.barrier(group_name="tp")
        gathered = ops.all_gather(x, ranks, group_name="tp")
        one, other = ops.all_reduce(x, group_name="tp"), ops.all_reduce(x, group_name="tp")
        early, late, unused = x @ x, x @ x.t(), torch.empty_like(x)
        ops.all_reduce_out(early, early, group_name="tp")
        ops.broadcast_out(x, unused, 0, group_name="tp")
        ops.barrier(group_name="tp")
        ops.all_gather_out(x, x.new_empty(4 * ranks, 4), group_name="tp")
        ops.all_reduce_rms_norm_out(late, late, x[0], 1e-5, group_name="tp")
        return other, one, gathered, first, second, late @ x, early @ x

    results, [code] = run_and_get_code(
        torch.compile(program, fullgraph=True), torch.ones(4, 4, device=device)
    )
    assert [step for step in steps_of(code) if step not in ("empty_strided", "extern_kernels")] == [
        *["create_userbuffers_tensor"] * 2,
        *["broadcast", "barrier", "all_gather", "all_reduce", "all_reduce"],
        *["all_reduce_out", "broadcast_out", "barrier", "all_gather_out"],
        "all_reduce_rms_norm_out",
    ]
    assert manager.find(results[3]).offset != manager.find(results[4]).offset


def test_compiling_on_one_rank_makes_no_call_even_of_constants(start):
    manager = start("cpu", timeout=60)

    def program():
        mutated = torch.tensor([2.0])
        ops.all_reduce_out(mutated, mutated)
        return ops.all_reduce(torch.tensor([1.0])), mutated

    if manager.rank == 0:
        program = torch.compile(program, fullgraph=True, backend="aot_eager")
    assert [total.item() for total in program()] == [manager.world_size, 2 * manager.world_size]
    assert ops.all_reduce(torch.tensor([100.0])).item() == 100 * manager.world_size


def test_inductor_neither_pads_nor_turns_an_input_so_that_it_needs_no_copy(gpu_manager):
    def program(x):
        return ops.all_reduce((x.transpose(0, 1) * 2).contiguous()), ops.all_reduce(x[0] * 2)

    x = parts((8, 64, 2049))[gpu_manager.rank].to(gpu_manager.device)
    results, [code] = run_and_get_code(torch.compile(program, fullgraph=True), x)
    for seen, expected in zip(results, program(x), strict=True):
        assert_same(seen, expected)
        assert f"empty_strided_cuda({tuple(expected.shape)}, {expected.stride()}," in code


def test_owned_rows_traces_once_for_every_batch_size(start):
    manager = start("cpu")

    def program(x):
        return ops.all_gather_rows(x[manager.owned_rows(x.shape[0])], x.shape[0])

    compiled = torch.compile(program, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(compiled(noise((7, 5), 0)), noise((7, 5), 0))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in [11, 12, 13]:
            assert_same(compiled(noise((rows, 5), rows)), noise((rows, 5), rows))


def test_control_flow_works_eagerly_and_the_compiler_names_its_limit(start):
    manager = start("cpu")

    def branch(x):
        return torch.cond(x.sum() > 0, lambda y: ops.all_reduce(y), lambda y: y.clone(), (x,))

    def loop(x):
        return torch.while_loop(lambda y: y[0] < 1, lambda y: (ops.all_reduce(y),), (x,))

    for program, name in [(branch, "torch.cond"), (loop, "torch.while_loop")]:
        with pytest.raises(RuntimeError, match=f"all_reduce cannot be compiled inside {name}"):
            torch.compile(program, fullgraph=True, backend="aot_eager")(torch.ones(2))
    assert branch(torch.ones(2)).tolist() == [manager.world_size] * 2


def test_the_compilers_caches_know_the_packages_version_on_every_thread(world):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        part_of_the_key = threads.submit(torch._inductor.config.save_config_portable).result()
    assert f"'userbuffers': '{userbuffers.__version__}'" in str(part_of_the_key)


def test_a_graphs_results_leave_the_heap_and_go_on_sharing_memory(manager):
    """This is what mode="reduce-overhead" needs, and it can be checked without a GPU."""

    def model(inputs):
        given = inputs.pop()
        made = in_heap(given * 2)
        return made[1:], made.t(), given[0], None

    given = in_heap(noise((3, 4), 0))
    tail, turned, alias, nothing = returning_no_heap_memory(model)([given])
    assert_same(tail, given[1:] * 2)
    assert_same(turned, given.t() * 2)
    assert (manager.find(tail), turned.stride(), nothing) == (None, (1, 4), None)
    assert tail.data_ptr() == turned[:, 1].data_ptr()
    assert alias.data_ptr() == given.data_ptr()


def test_compiled_layers_replay_in_a_graph(gpu_manager):
    compiled = torch.compile(layers, fullgraph=True)
    inputs = layer_inputs(gpu_manager, 3000)
    compiled(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = compiled(*inputs)
    for seed in [5, 6]:
        inputs[0].copy_(noise((3000, HIDDEN), seed))
        graph.replay()
        for seen, expected in zip(outputs, layers(*inputs), strict=True):
            assert_same(seen, expected)
    assert gpu_manager.usage().staged_calls == 0


def test_reduce_overhead_uses_the_heap_and_returns_its_results(gpu_manager):
    def program(x, residual, matrix, weight):
        x, residual = ops.all_reduce_rms_norm(ops.linear(x, matrix), weight, 1e-5, residual)
        partial = ops.linear(x, matrix)
        ops.all_reduce_out(partial, partial)
        return partial @ matrix.t(), residual

    compiled = torch.compile(program, fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for seed in range(4):
        inputs = layer_inputs(gpu_manager, 3000, seed)
        torch.compiler.cudagraph_mark_step_begin()
        results = compiled(*inputs)
        torch.testing.assert_close(results, program(*inputs))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
    assert gpu_manager.usage().staged_calls == 0
