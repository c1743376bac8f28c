"""A forked child, such as a DataLoader's worker, is no rank, and cannot harm its parent."""

import contextlib
import functools
import gc
import os
import signal
import threading
import traceback

import pytest
import torch
import torch.distributed as dist
from support import assert_same, error_of, in_heap, ops

import userbuffers
from userbuffers import ErrorCode

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def in_a_child(work):
    """Fails if `work` raises, crashes or hangs."""
    child = os.fork()
    if child == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            work()
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


@contextlib.contextmanager
def meanwhile(work):
    """Another thread does `work` again and again, and so holds its locks at some forks."""
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_a_child_is_refused_every_call_and_may_drop_everything(start, device):
    manager = start(device, on_error=print)
    x, on_host = in_heap(torch.ones(4, 4)), torch.ones(4, 4)
    held = {"tensor": in_heap(torch.ones(8)), "pool": userbuffers.GraphPool(manager)}
    own = torch.ones(8, device=device)
    held["collected"], registration = manager.register_memory(own), manager.register_memory(own)
    if device.type == "cuda":
        held["mem_pool"] = manager.mem_pool
    alone, received = manager.sub_group([manager.rank], name="alone"), torch.zeros_like(own)
    held["requests"] = [alone.isend(own, 0), alone.irecv(received, 0)]
    manager.synchronize()

    def child():
        for operator in [
            lambda: ops.all_reduce(x),
            lambda: ops.all_reduce_out(x, x),
            lambda: ops.barrier(),
            lambda: ops.barrier(group_name="alone"),
            lambda: ops.linear(x, x),
            lambda: ops.create_userbuffers_tensor((1,), torch.int8),
        ]:
            with pytest.raises(RuntimeError, match="forked"):
                operator()
        for call, *arguments in [
            (manager.check,),
            (manager.synchronize,),
            (manager.usage,),
            (manager.describe,),
            (manager.abort, "the child"),
            (manager.set_timeout, 1),
            (manager.reserve, "1M"),
            (manager.register_memory, x),
            (manager.register_memory, "no tensor"),
            (manager.register_graph_inputs,),
            (manager.owned_rows, 4),
            (manager.find, x),
            (functools.partial(manager.split, 0, name="new"),),
            (functools.partial(manager.sub_group, [0], name="new"),),
            (alone.isend, x, 0),
            (alone.wait, held["requests"]),
            (manager.mark_used, on_host, None),
            (getattr, manager, "mem_pool"),
            (userbuffers.GraphPool, manager),
            (held["pool"].__enter__,),
            (userbuffers.StreamReader().collective_open, __file__),
        ]:
            assert error_of(call, *arguments).code == ErrorCode.INVALID_STATE, call
        if device.type == "cpu":
            assert x.tolist() == on_host.tolist()
            x.zero_()
        registration.close()
        held.clear()
        userbuffers.finalize()
        gc.collect(0)

    if manager.rank == 0:
        with meanwhile(lambda: ops.create_userbuffers_tensor((1,), torch.int8)):
            for _ in range(5):
                in_a_child(child)
    alone.wait(held["requests"])
    assert_same(received, own)
    assert_same(ops.all_reduce(x), on_host * manager.world_size)


def test_a_childs_reader_works_although_its_parent_was_reading(world, tmp_path):
    path = tmp_path / "bytes"
    path.write_bytes(bytes(range(8)))
    is_reading, may_end = threading.Event(), threading.Event()
    reader = userbuffers.StreamReader(
        path, on_progress=lambda *_: is_reading.set() or may_end.wait()
    )

    def child():
        out, reader.on_progress = torch.zeros(8, dtype=torch.uint8), None
        reader.reset()
        assert reader.readinto(out) == 8
        assert out.tolist() == list(range(8))

    thread = threading.Thread(target=reader.readinto, args=(torch.zeros(1),))
    thread.start()
    try:
        assert is_reading.wait(60)
        in_a_child(child)
    finally:
        may_end.set()
        thread.join()


def test_a_daemons_own_manager_takes_none_of_the_standard_descriptors(world):
    def daemon():
        alone = dist.ProcessGroup(dist.HashStore(), 0, 1)
        os.closerange(0, 3)
        userbuffers.initialize(alone, device="cpu", heap_size="1M", on_error=print)
        for descriptor in range(3):
            with pytest.raises(OSError, match="Bad file descriptor"):
                os.write(descriptor, b"8 bytes.")
        assert ops.all_reduce(torch.ones(())).item() == 1

    in_a_child(daemon)
