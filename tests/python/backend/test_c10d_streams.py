"""What only a GPU can show."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import allow_inflight_collective_as_graph_input_ctx


@pytest.fixture(autouse=True)
def _connected(gpu):
    dist.all_reduce(torch.zeros(1, device=gpu))


def hold_up_stream():
    torch.cuda._sleep(500_000_000)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_barrier_stops_the_thread_until_all_ranks_and_their_streams_are_there(
    tmp_path, rank, is_async
):
    paths = [tmp_path / "note"]
    dist.broadcast_object_list(paths, 0)
    if rank == 0:
        time.sleep(1)
        paths[0].touch()
    hold_up_stream()
    earlier = torch.cuda.current_stream().record_event()
    if work := dist.barrier(async_op=is_async):
        work.wait()
    assert paths[0].exists()
    assert earlier.query()


def test_the_tensor_of_an_asynchronous_call_gets_no_new_owner_too_soon(gpu, rank):
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(first):
        x = torch.ones(1 << 20, device=gpu)
    second.wait_stream(first)
    with torch.cuda.stream(second):
        if rank == 1:
            hold_up_stream()
        dist.all_reduce(x, async_op=True).wait()
    del x
    with torch.cuda.stream(first):
        sevens = torch.full((1 << 20,), 7.0, device=gpu)
    torch.cuda.synchronize()
    assert sevens.eq(7).all()


def test_calls_that_nobody_waits_for_hold_no_memory_for_long(gpu):
    def reserved_after(calls):
        for number in range(calls):
            dist.all_reduce(torch.ones(1 << 16, device=gpu), async_op=True)
            if number % 100 == 99:
                torch.cuda.synchronize()
        return torch.cuda.memory_reserved()

    assert reserved_after(1000) + (32 << 20) >= reserved_after(9000)


def test_a_graph_uses_the_memory_of_a_call_again_once_that_has_been_waited_for(gpu, size):
    x, graph = torch.ones(1 << 20, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        before, y = torch.cuda.memory_reserved(), x
        for _ in range(64):
            y = y / size
            dist.all_reduce(y, async_op=True).wait()
        assert torch.cuda.memory_reserved() - before <= 8 * x.nbytes
    graph.replay()
    torch.testing.assert_close(y, x)


@pytest.mark.parametrize("method", ["synchronize", "block_current_stream"])
def test_a_work_that_wraps_another_holds_up_the_current_stream_too(gpu, rank, size, method):
    x = torch.ones(4, device=gpu)
    with torch.cuda.stream(torch.cuda.Stream()), allow_inflight_collective_as_graph_input_ctx():
        torch.cuda.synchronize()
        if rank == 1:
            hold_up_stream()
        work = dist.all_reduce(x, async_op=True)
        getattr(work, method)()
        assert x.tolist() == [size] * 4
        assert torch._C._distributed_c10d._get_work_registry_size() == 0


def test_a_future_does_not_wait_for_a_later_call(gpu, rank, size):
    x, y = torch.ones(4, device=gpu), torch.ones(4, device=gpu)
    group = dist.new_group(backend="gloo")
    first = dist.all_reduce(x, async_op=True)
    if rank == 1:
        dist.barrier(group)
    second = dist.all_reduce(y, async_op=True)
    for _ in range(40):  # PyTorch's pools have 32 streams.
        assert first.get_future().wait()[0].tolist() == [size] * 4
    if rank != 1:
        dist.barrier(group)
    assert second.get_future().wait()[0].tolist() == [size] * 4
    dist.destroy_process_group(group)


def test_replays_and_calls_on_other_streams_run_in_the_order_of_their_launches(gpu, rank, size):
    x, graph = torch.ones(4096, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        if rank == 1:
            hold_up_stream()
        dist.all_reduce(x)
    before, after = x[:1], x[:2]
    with torch.cuda.stream(torch.cuda.Stream()):
        dist.all_reduce(before, async_op=True)
    graph.replay()
    with torch.cuda.stream(torch.cuda.Stream()):
        dist.all_reduce(after)
    torch.cuda.synchronize()
    assert x[:3].tolist() == [size**3, size**2, size]


def test_both_forms_of_a_call_and_a_batch_replay_in_a_graph(gpu, rank, size):
    x, received = torch.zeros(4096, device=gpu), torch.zeros(4096, device=gpu)

    def step():
        dist.all_reduce(x)
        dist.all_reduce(x, async_op=True).wait()
        send = dist.P2POp(dist.isend, x + rank, (rank + 1) % size)
        receive = dist.P2POp(dist.irecv, received, (rank - 1) % size)
        for work in dist.batch_isend_irecv([receive, send]):
            work.wait()

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    for value in [1, 2]:
        x.fill_(value)
        graph.replay()
        assert received.eq(value * size**2 + (rank - 1) % size).all()


def test_all_ranks_may_send_a_small_tensor_before_they_receive(gpu, rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    sent, received = torch.full((256,), rank, device=gpu), torch.full((256,), -1, device=gpu)
    ring = [dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, received, before)]
    for work in dist.batch_isend_irecv(ring):  # It connects the pairs.
        work.wait()
    dist.send(sent + 10, after)
    dist.recv(received, before)
    assert received.eq(before + 10).all()


def test_a_groups_first_call_is_refused_in_a_capture(gpu):
    group, x = dist.new_group(), torch.ones(1, device=gpu)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(dist.DistBackendError, match="before the capture"):
            dist.all_reduce(x, group=group)
    dist.destroy_process_group(group)
