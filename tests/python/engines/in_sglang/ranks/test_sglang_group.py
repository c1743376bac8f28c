"""SGLang's groups, with the plug-in in front of them."""

import msgspec
import pytest
import torch
import torch.distributed as dist
from sglang_parts import IS_OLD, Stack, parts


def only_warning(warnings):
    lines = [None] * dist.get_world_size()
    dist.all_gather_object(lines, warnings)
    (warning,) = (line for of_rank in lines for line in of_rank)
    return warning


def test_sums_of_every_size_are_carried_and_leave_their_input_alone(group, counts):
    from sglang.srt.distributed import tensor_model_parallel_all_reduce

    memory = group.userbuffers_carrier.manager.usage().overhead
    for rows in (0, 1, 64, 5000):
        inputs = parts(rows, 1024)
        mine = inputs[group.rank].clone()
        assert torch.equal(tensor_model_parallel_all_reduce(mine), sum(inputs))
        assert torch.equal(mine, inputs[group.rank])
    assert counts.as_dict() == {"carried": 4, "fused": 0, "declined": {}}
    assert group.userbuffers_carrier.manager.usage().overhead == memory


def test_a_sum_in_place_is_carried_whatever_its_strides(group, counts):
    """SGLang's operator `inplace_all_reduce` calls this method, but exists only on GPUs."""
    for inputs in (parts(4, 6), [one.t() for one in parts(4, 6)]):
        mine = inputs[group.rank].clone()
        group._all_reduce_in_place(mine)
        assert torch.equal(mine, sum(inputs))
    assert counts.carried == 2


def test_gathers_and_reduce_scatters_work_along_every_dimension(group, counts):
    size, rank = group.world_size, group.rank
    inputs = parts(size, 2 * size, 3 * size)
    for dim in (0, 1, 2, -1):
        assert torch.equal(group.all_gather(inputs[rank], dim), torch.cat(inputs, dim))
        part = group.reduce_scatter_along_dim(inputs[rank], dim)
        assert torch.equal(part, sum(inputs).chunk(size, dim)[rank])
    assert counts.carried == 8


def test_a_gather_fills_a_stack_or_a_list_and_takes_any_type(group, counts):
    inputs = parts(3, 5, dtype=torch.uint8)
    stack = torch.zeros(group.world_size, 3, 5, dtype=torch.uint8)
    group.all_gather_into_tensor(stack, inputs[group.rank])
    assert torch.equal(stack, torch.stack(inputs))
    group.all_gather(inputs[group.rank] + 1, output_tensor_list=list(stack))
    assert torch.equal(stack, torch.stack(inputs) + 1)
    assert counts.carried == 2


def test_a_rank_may_gather_from_and_scatter_into_its_own_part(group, counts):
    """SGLang does both under data-parallel attention."""
    inputs = parts(2 * group.world_size, 3)
    whole = inputs[group.rank].clone()
    mine = whole.chunk(group.world_size)[group.rank]
    group.reduce_scatter_tensor(mine, whole)
    group.all_gather_into_tensor(whole, mine)
    assert torch.equal(whole, sum(inputs))
    assert counts.carried == 2


def test_a_declined_sum_goes_to_sglang_and_is_counted_with_its_reason(group, counts):
    inputs = parts(2 * group.world_size, dtype=torch.uint8)
    mine, part = inputs[group.rank].clone(), torch.zeros(2, dtype=torch.uint8)
    assert torch.equal(group.all_reduce(mine), sum(inputs))
    assert torch.equal(mine, inputs[group.rank])
    group.reduce_scatter_tensor(part, mine)
    assert torch.equal(part, sum(inputs).chunk(group.world_size)[group.rank])
    group._all_reduce_in_place(mine)
    assert torch.equal(mine, sum(inputs))
    assert counts.as_dict() == {"carried": 0, "fused": 0, "declined": {"a sum of torch.uint8": 3}}


def test_compiled_code_makes_each_call_when_it_runs_and_outlives_its_size(group, counts):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def step(mine):
        part = mine.new_empty(mine.shape[0] // group.world_size, mine.shape[1])
        group.reduce_scatter_tensor(part, group.all_reduce(mine))
        return group.all_gather(part, 0)

    for number, rows in enumerate((4, 4, 600), start=1):
        inputs = parts(rows, 1024)
        with torch.compiler.set_stance("default" if number == 1 else "fail_on_recompile"):
            assert torch.equal(step(inputs[group.rank]), group.world_size * sum(inputs))
        assert counts.carried == 3 * number


def test_graph_inputs_are_registered_after_each_capture(group, monkeypatch):
    """CPUs capture nothing, so this shows only when the registration is made and ended."""
    from sglang.srt.distributed.parallel_state import graph_capture

    # A build of PyTorch for CUDA would give SGLang the streams of a GPU that is not there.
    monkeypatch.setattr(torch, "get_device_module", lambda *_: torch.cpu)
    for _ in range(2):
        with graph_capture():
            assert group.userbuffers_carrier._graph_inputs is None
        assert "mapped" in repr(group.userbuffers_carrier._graph_inputs)


def test_destroying_the_groups_gives_the_memory_back(make_groups):
    import userbuffers

    name = make_groups().userbuffers_carrier.manager.name
    assert userbuffers.is_initialized(name)
    make_groups()
    assert not userbuffers.is_initialized(name)


@pytest.mark.parametrize("hook", ["fused norm", "method"])
def test_a_missing_hook_on_one_rank_leaves_sglang_as_it_was_on_all(
    make_groups, monkeypatch, our_warnings, hook
):
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers import layernorm

    owner, name = {
        "fused norm": (layernorm, "_forward_with_allreduce_fusion"),
        "method": (GroupCoordinator, "_reduce_scatter_tensor"),
    }[hook]
    if dist.get_rank() == 1:
        monkeypatch.delattr(owner, name)
    assert type(make_groups()) is GroupCoordinator
    assert Stack().run(torch.zeros(4, 4096))[-1].unique().tolist() == [18]
    warning = only_warning(our_warnings)
    assert "on rank 1, this version of SGLang has no" in warning
    assert name in warning


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("elastic_ep_backend", "mooncake"),
        ("enable_pdmux", True) if IS_OLD else ("cuda_graph_persistence", "save"),
    ],
)
def test_all_decline_under_an_argument_that_is_not_supported(
    make_groups, our_warnings, name, value
):
    """SGLang refuses these arguments on CPUs, so they are set once it has checked the others."""
    from sglang.srt.distributed.parallel_state import GroupCoordinator, init_model_parallel_group
    from sglang.srt.runtime_context import get_server_args

    ranks = make_groups().ranks
    assert hasattr(get_server_args(), name)
    # Published arguments are read-only.
    force = object.__setattr__ if IS_OLD else msgspec.structs.force_setattr
    force(get_server_args(), name, value)
    group = init_model_parallel_group([ranks], dist.get_rank(), "gloo", group_name="tp")
    assert type(group) is GroupCoordinator
    assert f"under --{name.replace('_', '-')} SGLang" in only_warning(our_warnings)
    group.destroy()
