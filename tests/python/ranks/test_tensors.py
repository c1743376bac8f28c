import gc
import random
import threading

import pytest
import torch
from support import assert_same, everyones, in_heap, noise, ops

import userbuffers


def test_a_region_goes_back_when_the_last_view_dies(manager):
    tensor = ops.create_userbuffers_tensor((4, 100), torch.bfloat16)
    assert (tensor.shape, tensor.dtype, tensor.device) == ((4, 100), torch.bfloat16, manager.device)
    region = manager.find(tensor)
    assert (region.address, region.size) == (tensor.data_ptr(), 800)
    views = [tensor[3, 50:], tensor.t()]
    del tensor
    views.pop()
    assert manager.find(views[0]) == region
    thread = threading.Thread(target=views.pop)
    thread.start()
    thread.join()
    assert manager.usage().in_use == 0


def test_scalars_empty_tensors_and_rare_types(manager):
    for shape in [(), (0,), (3, 0, 2), (2, 3)]:
        for dtype in [torch.complex128, torch.float4_e2m1fn_x2]:
            tensor = ops.create_userbuffers_tensor(shape, dtype)
            like = torch.empty(shape, dtype=dtype)
            assert (tensor.shape, tensor.stride(), tensor.dtype) == (shape, like.stride(), dtype)
            assert manager.usage().in_use == (256 if tensor.numel() else 0)
            del tensor


def test_ranks_drop_their_tensors_in_any_order(manager):
    own = random.Random(manager.rank)
    held, offsets = [], []
    for step in range(40):
        tensor = in_heap(torch.full((3000,), float(step + manager.rank)))
        ops.all_reduce_out(tensor, tensor)
        offsets.append(manager.find(tensor).offset)
        cycle = [tensor, sum(step + rank for rank in range(manager.world_size))]
        cycle.append(cycle)
        held.append(cycle)
        if own.random() < 0.6:
            held.pop(own.randrange(len(held)))
        if own.random() < 0.3:
            gc.collect(1)
    assert all((tensor == expected).all() for tensor, expected, _ in held)
    assert len(set(everyones(tuple(offsets)))) == manager.world_size


def test_linear_is_pytorchs_with_its_result_in_the_heap(manager):
    weight = torch.nn.Parameter(noise((48, 32), 1, torch.int32).float().to(manager.device))
    bias = torch.arange(48.0, device=manager.device)
    for shape in [(32,), (5, 32), (2, 3, 32), (0, 32)]:
        input = noise(shape, 2, torch.int32).float().to(manager.device)
        for arguments in [(input, weight), (input, weight.t().contiguous().t(), bias)]:
            output = ops.linear(*arguments)
            assert torch.equal(output, torch.nn.functional.linear(*arguments))
            assert (manager.find(output) is None) == (output.numel() == 0)


def test_linear_follows_autocast(manager):
    x = torch.ones(4, 4, device=manager.device)
    with torch.autocast(manager.device.type, torch.bfloat16):
        assert_same(ops.linear(x, x, x[0]), torch.nn.functional.linear(x, x, x[0]))


def test_compiled_linear_follows_autocast(manager):
    x = torch.ones(4, 4, device=manager.device)
    linear = torch.compile(lambda x: ops.linear(x, x), backend="aot_eager", fullgraph=True)
    with torch.autocast(manager.device.type, torch.bfloat16):
        assert_same(linear(x), torch.nn.functional.linear(x, x))


def read_late(tensor):
    """Copies the tensor on a stream of its own, a tenth of a second from now."""
    copy, stream = torch.empty(tensor.shape, device=tensor.device), torch.cuda.Stream()
    torch.cuda._sleep(1)  # Loading a kernel would wait for the other stream.
    copy.zero_()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        copy.copy_(tensor)
    return copy, stream


@pytest.mark.parametrize("way", ["record_stream", "on a view", "in inference mode", "mark_used"])
def test_a_recorded_tensor_is_not_reused_before_its_other_stream_is_done(gpu_manager, way):
    with torch.inference_mode(way == "in inference mode"):
        tensor = in_heap(torch.ones(1 << 20))
        copy, stream = read_late(tensor)
        if way == "mark_used":
            gpu_manager.mark_used(tensor, stream)
        else:
            (tensor[5:] if way == "on a view" else tensor).record_stream(stream)
        del tensor
        ops.create_userbuffers_tensor((gpu_manager.usage().capacity // 4,), torch.float32).zero_()
    stream.synchronize()
    assert_same(copy, torch.ones(1 << 20))


def test_a_recorded_tensor_keeps_the_heap_of_a_finalized_manager(start, gpu):
    start(gpu)
    tensor = in_heap(torch.ones(1 << 20))
    userbuffers.finalize()
    copy, stream = read_late(tensor)
    tensor.record_stream(stream)
    del tensor
    stream.synchronize()
    assert_same(copy, torch.ones(1 << 20))
