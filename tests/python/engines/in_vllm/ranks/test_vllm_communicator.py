"""vLLM's groups, with the plug-in in front of its communicators for CUDA and for CPUs."""

import pytest
import torch
import torch.distributed as dist


@pytest.fixture(params=["Cuda", "Cpu"])
def group(request, make_groups, monkeypatch):
    monkeypatch.setenv("TEST_LIKE_CUDA", str(int(request.param == "Cuda")))
    group = make_groups()
    assert f"{request.param}Communicator" in [
        one.__name__ for one in type(group.device_communicator).__mro__
    ]
    return group


def parts(*shape, dtype=torch.float32):
    numbers = torch.arange(torch.Size(shape).numel()).reshape(shape) % 61
    return [(numbers * (rank + 1)).to(dtype) for rank in range(dist.get_world_size())]


def test_sums_of_every_size_are_carried_and_leave_their_input_alone(group, counts):
    for rows in (0, 1, 64, 5000):
        inputs = parts(rows, 1024)
        mine = inputs[group.rank].clone()
        assert torch.equal(group.all_reduce(mine), sum(inputs))
        assert torch.equal(mine, inputs[group.rank])
    assert counts.as_dict() == {"carried": 4, "fused": 0, "declined": {}}


def test_a_sum_has_the_strides_that_vllm_promises_its_compiler(group):
    inputs = [one.t() for one in parts(4, 6)]
    total = group.all_reduce(inputs[group.rank])
    assert torch.equal(total, sum(inputs))
    assert total.stride() == torch.empty_like(inputs[0]).stride()


def test_gathers_and_reduce_scatters_work_along_every_dimension(group, counts):
    size, rank = group.world_size, group.rank
    inputs = parts(size, 2 * size, 3 * size)
    for dim in (0, 1, 2, -1):
        whole = torch.cat(inputs, dim)
        assert torch.equal(group.all_gather(inputs[rank], dim), whole)
        gathered = group.gather(inputs[rank], dst=1, dim=dim)
        assert torch.equal(gathered, whole) if rank == 1 else gathered is None
        part = group.reduce_scatter(inputs[rank], dim)
        assert torch.equal(part, sum(inputs).chunk(size, dim)[rank])
        assert part.is_contiguous()
    assert counts.carried == 12


def test_gathers_take_types_that_cannot_be_summed(group, counts):
    for dtype in (torch.bool, torch.uint8, torch.float8_e4m3fn):
        inputs = parts(3, 5, dtype=dtype)
        whole = group.all_gather(inputs[group.rank], 1)
        assert torch.equal(whole.float(), torch.cat([one.float() for one in inputs], 1))
    assert counts.carried == 3


def test_even_parts_are_carried_by_every_method(group, counts):
    size, rank, communicator = group.world_size, group.rank, group.device_communicator
    inputs = parts(2 * size, 3)
    mine, whole, part = inputs[rank], torch.cat(inputs), sum(inputs).chunk(size)[rank]
    assert torch.equal(group.all_gatherv(mine), whole)
    assert torch.equal(group.all_gatherv([mine, -mine], sizes=[2 * size] * size)[1], -whole)
    assert torch.equal(group.reduce_scatterv(mine, 0, [2] * size), part)
    assert torch.equal(communicator.custom_all_gather(mine), whole)
    assert torch.equal(communicator.custom_reduce_scatter(mine), part)
    assert counts.carried == 6


@pytest.mark.parametrize("sizes", [[3, 1], [0, 700]])
def test_parts_of_different_sizes_are_carried(group, counts, sizes):
    rank, inputs = group.rank, parts(sum(sizes), 5)
    mine, part = inputs[0].split(sizes)[rank], sum(inputs).split(sizes)[rank]
    assert torch.equal(group.all_gatherv(mine, sizes=sizes), inputs[0])
    assert torch.equal(group.all_gatherv([mine, mine > 9], sizes=sizes)[1], inputs[0] > 9)
    assert torch.equal(group.reduce_scatterv(inputs[rank], 0, sizes), part)
    assert torch.equal(group.reduce_scatterv(inputs[rank].t(), -1, sizes), part.t())
    assert counts.as_dict() == {"carried": 5, "fused": 0, "declined": {}}


def test_a_declined_sum_goes_to_vllm_and_is_counted_with_its_reason(group, counts):
    inputs = parts(7, dtype=torch.uint8)
    mine = inputs[group.rank].clone()
    assert torch.equal(group.all_reduce(mine), sum(inputs))
    assert torch.equal(mine, inputs[group.rank])
    assert counts.as_dict() == {"carried": 0, "fused": 0, "declined": {"a sum of torch.uint8": 1}}


def test_a_missing_hook_on_one_rank_leaves_vllm_as_it_was_on_all(
    make_groups, monkeypatch, our_warnings
):
    from vllm import envs
    from vllm.v1.worker.gpu_worker import Worker

    if dist.get_rank() == 1:
        monkeypatch.delattr(Worker, "compile_or_warm_up_model")
        monkeypatch.delattr(Worker.__mro__[1], "compile_or_warm_up_model")
    group = make_groups()
    assert type(group.device_communicator).__name__ == "CudaCommunicator"
    assert "USERBUFFERS_PLUGIN" not in envs.compile_factors()
    assert torch.equal(group.all_reduce(parts(5)[group.rank]), sum(parts(5)))
    lines = [None] * group.world_size
    dist.all_gather_object(lines, our_warnings)
    (warning,) = (line for of_rank in lines for line in of_rank)
    assert "on rank 1, this version of vLLM has no" in warning
    assert "compile_or_warm_up_model" in warning


def test_graph_inputs_are_registered_after_the_warm_up_of_a_gpu_worker(make_groups, monkeypatch):
    from vllm.v1.worker.gpu_worker import Worker

    from userbuffers_plugin._patching import wrap
    from userbuffers_plugin._vllm import _hooks, _take_over

    carrier = make_groups().device_communicator.userbuffers_carrier
    # The real warm-up needs a GPU. This one reports what is registered while it would capture.
    monkeypatch.setattr(Worker, "compile_or_warm_up_model", lambda _: carrier._graph_inputs)
    wrap(_hooks.WARM_UP, _take_over._warm_up)
    for _ in range(2):
        assert Worker.compile_or_warm_up_model(None) is None
        assert "mapped" in repr(carrier._graph_inputs)
