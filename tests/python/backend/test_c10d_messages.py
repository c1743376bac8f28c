import datetime
import time

import pytest
import torch
import torch.distributed as dist

from userbuffers._c10d import gpu_messages


def filled(value, count=4, device="cpu"):
    return torch.full((count,), float(value), device=device)


@pytest.mark.parametrize("count", [1, 16 << 20], ids=["4B", "64MiB"])
@pytest.mark.parametrize("first", ["receive", "send"])
def test_a_ring_in_one_batch_ends_whatever_comes_first(device, rank, size, count, first):
    after, before = (rank + 1) % size, (rank - 1) % size
    sent, received = filled(rank, count, device), filled(-1, count, device)
    batch = [dist.P2POp(dist.irecv, received, before), dist.P2POp(dist.isend, sent, after)]
    for work in dist.batch_isend_irecv(batch if first == "receive" else batch[::-1]):
        work.wait()
    assert torch.equal(received, filled(before, count, device))


class SerialQueue:
    """A GPU may run the kernels of different streams one after another, as the CPU does here."""

    def __init__(self, group):
        self.group = group

    def launch(self, job, work, tensors):
        job()
        work.queue, work.event, work.loan = self, None, None

    def stop(self, seconds):
        return True


def test_a_batch_for_a_gpu_ends_even_if_its_messages_run_one_by_one(monkeypatch, rank, size):
    monkeypatch.setattr(gpu_messages, "GpuQueue", SerialQueue)
    group = dist.new_group()
    messages = group._get_backend(torch.device("cpu")).member.gpu_messages
    received = [filled(-1) for _ in range(size)]
    peers = [(rank + step) % size for step in range(size)]
    messages.expect_batch(2 * size)
    for peer in peers:
        messages.post(received[peer], peer, is_send=False)
    for peer in peers:
        messages.post(filled(10 * rank + peer), peer, is_send=True)
    assert [x.tolist() for x in received] == [[10 * peer + rank] * 4 for peer in range(size)]
    dist.destroy_process_group(group)


def test_a_rank_may_send_to_itself_in_a_batch(device, rank):
    sent, received = filled(3, device=device), filled(-1, device=device)
    batch = [dist.P2POp(dist.isend, sent, rank), dist.P2POp(dist.irecv, received, rank)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert torch.equal(received, sent)


@pytest.mark.parametrize("shape", [(), (0,), (3, 5)])
def test_messages_take_any_shape_and_strides(device, rank, shape):
    values = torch.arange(torch.Size(shape).numel(), device=device).view(shape).to(torch.int16)
    x = values.new_zeros((*shape, 2))[..., 1]
    if rank == 0:
        dist.send(x.copy_(values), 1)
    if rank == 1:
        assert dist.recv(x, 0) == 0
        assert torch.equal(x, values)


def test_a_send_advances_while_its_rank_is_in_a_collective(device, rank):
    x = filled(rank, 1 << 20, device)
    work = dist.isend(x, 1) if rank == 0 else None
    if rank == 1:
        dist.recv(x, 0)
        assert torch.equal(x, torch.zeros_like(x))
    dist.all_reduce(filled(0, device=device))
    assert work is None or work.wait()


def test_a_receive_chooses_by_tag_and_group_and_then_in_order(rank):
    other = dist.new_group()
    keys = [(None, 5), (other, 5), (None, 6), (None, 5), (other, 2**31 - 1)]
    if rank == 0:
        works = [dist.isend(filled(i, i), 1, group, tag) for i, (group, tag) in enumerate(keys)]
        assert all(work.wait() for work in works)
    for i in [4, 2, 0, 3, 1] if rank == 1 else []:
        x = filled(-1, i)
        dist.recv(x, 0, *keys[i])
        assert torch.equal(x, filled(i, i))
    dist.destroy_process_group(other)


def test_a_receive_from_any_rank_tells_its_source(rank, size):
    if rank != 0:
        dist.send(filled(rank), 0, tag=9)
        return
    x = filled(-1)
    sources = [(dist.recv(x, tag=9), int(x[0])) for _ in range(1, size)]
    assert sorted(sources) == [(one, one) for one in range(1, size)]


def test_more_messages_than_the_library_can_have_open(rank):
    tensors = [filled(i if rank == 0 else -1, 1) for i in range(1100)]
    if rank < 2:
        works = [(dist.irecv if rank else dist.isend)(x, 1 - rank) for x in tensors]
        assert all(work.wait() for work in works)
        assert torch.cat(tensors).tolist() == list(range(1100))


def test_a_reply_may_go_into_the_tensor_of_a_send_that_nobody_waited_for(rank):
    x = filled(0)
    for _ in range(200 if rank < 2 else 0):
        if rank == 1:
            dist.recv(x, 0)
        dist.isend(x.add_(1), 1 - rank)
        if rank == 0:
            dist.recv(x, 1)
    dist.barrier()
    assert torch.equal(x, filled(400 if rank < 2 else 0))


def test_a_receive_may_listen_beyond_the_time_out_and_a_short_wait_leaves_it_open(rank):
    group = dist.new_group(timeout=datetime.timedelta(seconds=60))
    group.set_timeout(datetime.timedelta(seconds=1))
    x = filled(rank)
    if rank == 1:
        work = dist.irecv(x, 0, group)
        with pytest.raises(dist.DistBackendError, match=r"not ended within 1\.5 s"):
            work.wait(datetime.timedelta(seconds=1.5))
        assert not work.is_completed()
    dist.barrier()
    group.set_timeout(datetime.timedelta(seconds=60))
    if rank == 0:
        dist.send(x, 1, group)
    if rank == 1:
        while not work.is_completed():
            time.sleep(0.01)
        assert torch.equal(x, filled(0))
    dist.destroy_process_group(group)


def test_the_callback_of_a_receive_may_wait_for_another(rank):
    first, second = filled(-1), filled(-1)
    if rank == 1:
        future = dist.irecv(first, 0).get_future()
        future = future.then(lambda _: dist.irecv(second, 0).get_future().wait())
    dist.barrier()
    for value in [1, 2] if rank == 0 else []:
        dist.send(filled(value), 1)
    if rank == 1:
        future.wait()
        assert (first[0], second[0]) == (1, 2)


def test_destroying_a_group_cancels_its_receives_and_no_others(rank, size):
    group, x = dist.new_group(), filled(-1)
    cancelled = dist.irecv(filled(-1), (rank + 1) % size, group)
    kept = dist.irecv(x, (rank + 1) % size)
    dist.destroy_process_group(group)
    with pytest.raises(dist.DistBackendError, match="its group has ended"):
        cancelled.wait()
    dist.send(filled(rank), (rank - 1) % size)
    kept.wait()
    assert x[0] == (rank + 1) % size
