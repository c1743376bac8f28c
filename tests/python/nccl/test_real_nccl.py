"""What only a GPU and the real NCCL can show of ub-run. Two ranks run these tests under it."""

import ctypes
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

F32, SUM, SUSPEND_MEM, SHRINK_ABORT = 7, 0, 1, 1
INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS = 5, 6, 7
UNSET = -(2**31)
Handle = ctypes.c_void_p


class UniqueId(ctypes.Structure):
    _fields_ = [("data", ctypes.c_byte * 128)]


class Config(ctypes.Structure):
    """ncclConfig_t as of NCCL 2.29. An older NCCL reads as much of it as it knows."""

    _fields_ = [
        ("size", ctypes.c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("blocking", ctypes.c_int),
        ("first_numbers", ctypes.c_int * 3),
        ("net_name", ctypes.c_char_p),
        ("more_numbers", ctypes.c_int * 2),
        ("comm_name", ctypes.c_char_p),
        ("last_numbers", ctypes.c_int * 6),
        ("graph_usage_mode", ctypes.c_int),
        ("rma_contexts", ctypes.c_int),
    ]

    def __init__(self, blocking, graph_usage_mode):
        start = (ctypes.sizeof(self), 0xCAFEBEEF, 22900, blocking)
        others = ((UNSET,) * 3, None, (UNSET,) * 2, None, (UNSET,) * 6)
        super().__init__(*start, *others, graph_usage_mode, UNSET)


def current_context():
    context = Handle()
    ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
    return context.value


class Nccl:
    def __init__(self, library, device):
        self.library, self.device, self.rank = library, device, dist.get_rank()
        library.ncclGetLastError.restype = ctypes.c_char_p

    def last_error(self, comm=None):
        return self.library.ncclGetLastError(comm).decode()

    def __getattr__(self, name):
        def call(*arguments):
            before = current_context()
            result = getattr(self.library, f"nccl{name}")(*arguments)
            assert result in (0, IN_PROGRESS), f"nccl{name}: {self.last_error()}"
            assert before in (None, current_context()), f"nccl{name} has changed the context"

        return call

    def state_of(self, comm):
        state = ctypes.c_int(IN_PROGRESS)
        while state.value == IN_PROGRESS:
            self.CommGetAsyncError(comm, ctypes.byref(state))
        return state.value

    def join(self, blocking=True, graph_usage_mode=UNSET):
        own, comm = UniqueId(), Handle()
        self.GetUniqueId(ctypes.byref(own))
        ids = [bytes(own)]
        dist.broadcast_object_list(ids, 0)
        config = Config(blocking, graph_usage_mode)
        first = UniqueId.from_buffer_copy(ids[0])
        self.CommInitRankConfig(ctypes.byref(comm), 2, first, self.rank, ctypes.byref(config))
        assert self.state_of(comm) == 0, self.last_error(comm)
        return comm

    def ones(self, count=1024):
        return torch.ones(count, device=self.device)

    def allocate(self, count=1024):
        data = Handle()
        self.MemAlloc(ctypes.byref(data), ctypes.c_size_t(4 * count))
        layout = {"shape": (count,), "typestr": "<f4", "data": (data.value, False), "version": 2}
        return data, torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout))

    def add(self, comm, x, stream=None, output=None):
        data, count = Handle(x.data_ptr()), ctypes.c_size_t(x.numel())
        stream = stream or torch.cuda.current_stream(x.device)
        self.AllReduce(data, output or data, count, F32, SUM, comm, Handle(stream.cuda_stream))


@pytest.fixture(scope="session")
def nccl():
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    library, version = ctypes.CDLL("libnccl.so.2"), ctypes.c_int()
    library.ncclGetVersion(ctypes.byref(version))
    if torch.cuda.device_count() == 1:
        if version.value < 23000:
            pytest.skip("NCCL wants a GPU for each rank; put 2.30 or later into LD_PRELOAD")
        os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_NVLS_ENABLE="0", NCCL_MAX_CTAS="8")
    os.environ.update(USERBUFFERS_TIMEOUT="30", USERBUFFERS_RUN_MAX_SIZE="1M")
    # NCCL's own destroy would try for a minute to connect to a peer that has exited.
    os.environ.update(NCCL_SOCKET_RETRY_CNT="2")
    dist.init_process_group("gloo")
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    yield Nccl(library, torch.device("cuda", torch.cuda.current_device()))
    dist.destroy_process_group()


def test_success_without_blocking_comes_once_carried_and_forwarded_calls_are_queued(nccl):
    comm, x = nccl.join(blocking=False), nccl.ones(1 << 20)
    nccl.GroupStart()
    nccl.add(comm, x[:1024])
    nccl.add(comm, x)  # Too large to be carried.
    nccl.add(comm, x[:512])
    nccl.GroupEnd()
    assert nccl.state_of(comm) == 0
    assert x[[0, 512, -1]].tolist() == [8, 4, 2]
    nccl.CommFinalize(comm)
    assert nccl.state_of(comm) == 0
    nccl.CommDestroy(comm)


def hold_up(stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)


@pytest.mark.parametrize("count", [1024, 1 << 20], ids=["carried", "forwarded"])
def test_a_group_follows_all_of_its_streams_and_they_follow_it(nccl, count):
    comm, first, second = nccl.join(), torch.cuda.Stream(), torch.cuda.Stream()
    for _ in range(2):  # Loading a kernel may wait for the GPU, and so hide a fault.
        x, y, seen = nccl.ones(), nccl.ones(count), nccl.ones(count)
        torch.cuda.synchronize()
        hold_up(second)
        with torch.cuda.stream(second):
            x.fill_(5)
        nccl.GroupStart()
        nccl.add(comm, x, first)
        nccl.add(comm, y, second)
        nccl.GroupEnd()
        with torch.cuda.stream(first):
            seen.copy_(y)
        torch.cuda.synchronize()
        assert x.eq(10).all()
        assert seen.eq(2).all()
    nccl.CommDestroy(comm)


def test_replays_and_eager_calls_run_in_the_order_of_their_launches(nccl):
    comm, x = nccl.join(), nccl.ones()
    graph, streams = torch.cuda.CUDAGraph(), [torch.cuda.Stream() for _ in range(3)]
    with torch.cuda.graph(graph):
        if nccl.rank == 1:
            hold_up(torch.cuda.current_stream())
        nccl.add(comm, x)
    for stream in streams[:2]:
        with torch.cuda.stream(stream):
            graph.replay()
        nccl.add(comm, x[:1], streams[2])
    torch.cuda.synchronize()
    assert x[:2].tolist() == [16, 4], nccl.last_error(comm)
    del graph
    nccl.CommDestroy(comm)


def nodes_of_three_calls(nccl, comm, x):
    graph, count = torch.cuda.CUDAGraph(keep_graph=True), ctypes.c_size_t()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()  # Unlike `torch.cuda.graph`, it does not wait for the GPU.
        for _ in range(3):
            nccl.add(comm, x)
        graph.capture_end()
    cuda = ctypes.CDLL("libcuda.so.1")
    assert cuda.cuGraphGetNodes(Handle(graph.raw_cuda_graph()), None, ctypes.byref(count)) == 0
    return count.value


@pytest.mark.parametrize(
    ("variable", "mode", "nodes"),
    [("", UNSET, 5), ("0", UNSET, 3), ("on", UNSET, 5), ("", 1, 3), ("1", 1, 5)],
)
def test_a_graph_gets_event_nodes_unless_nccl_is_told_not_to_mix(
    nccl, monkeypatch, variable, mode, nodes
):
    monkeypatch.setenv("NCCL_GRAPH_MIXING_SUPPORT", variable)
    parent, child = nccl.join(graph_usage_mode=mode), Handle()
    nccl.CommSplit(parent, 0, nccl.rank, ctypes.byref(child), None)
    for comm in (child, parent):
        assert nodes_of_three_calls(nccl, comm, nccl.ones()) == nodes
        nccl.CommDestroy(comm)


def test_a_graphs_shape_does_not_depend_on_whether_an_earlier_call_has_ended(nccl):
    comm, x = nccl.join(), nccl.ones()
    hold_up(torch.cuda.current_stream())
    nccl.add(comm, x)
    early = nodes_of_three_calls(nccl, comm, x)
    torch.cuda.synchronize()
    assert nodes_of_three_calls(nccl, comm, x) == early
    nccl.CommDestroy(comm)


PEER_THAT_EXITS = """
import ctypes, os, sys
class UniqueId(ctypes.Structure):
    _fields_ = [("data", ctypes.c_byte * 128)]
cuda, context, comm = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
cuda.cuInit(0)
cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), int(sys.argv[2]))
cuda.cuCtxSetCurrent(context)
first = UniqueId.from_buffer_copy(bytes.fromhex(sys.argv[1]))
os._exit(ctypes.CDLL("libnccl.so.2").ncclCommInitRank(ctypes.byref(comm), 2, first, 1))
"""


@pytest.mark.parametrize("calls", [False, True], ids=["idle", "after a call"])
def test_a_destroy_does_not_wait_for_a_peer_that_has_exited(nccl, calls):
    seconds = 0
    if nccl.rank == 0:
        first, comm, gpu = UniqueId(), Handle(), 1 % torch.cuda.device_count()
        nccl.GetUniqueId(ctypes.byref(first))
        command = [sys.executable, "-c", PEER_THAT_EXITS, bytes(first).hex(), str(gpu)]
        with subprocess.Popen(command) as peer:
            nccl.CommInitRank(ctypes.byref(comm), 2, first, 0)
        assert peer.returncode == 0
        if calls:
            nccl.add(comm, nccl.ones())
            torch.cuda.synchronize()
            assert "rank 1 has died" in nccl.last_error(comm)
        assert nccl.state_of(comm) == (REMOTE_ERROR if calls else 0)
        start = time.monotonic()
        nccl.CommDestroy(comm)
        seconds = time.monotonic() - start
    dist.barrier()
    assert seconds < 2


def test_communicators_are_made_split_and_ended_a_hundred_times(nccl):
    for number in range(100):
        parent, child, x = nccl.join(), Handle(), nccl.ones()
        nccl.CommSplit(parent, nccl.rank * (number % 2), 0, ctypes.byref(child), None)
        for comm in [parent, child]:
            nccl.add(comm, x)
        assert x.eq(2 if number % 2 else 4).all()
        for comm in [child, parent]:
            nccl.CommFinalize(comm)
            nccl.CommDestroy(comm)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_program_keeps_its_green_context_and_its_sums(nccl, blocking):
    x, child = nccl.ones(1 << 18), Handle()
    torch.cuda.synchronize()
    primary = current_context()
    green = torch.cuda.GreenContext.create(8 if nccl.rank == 0 else 32, nccl.device.index)
    green.set_context()
    try:
        # Every call of `nccl` checks that it has kept the context.
        assert current_context() != primary
        comm = nccl.join(blocking)
        nccl.CommSplit(comm, 0, 0, ctypes.byref(child), None)
        assert nccl.state_of(comm) == 0, nccl.last_error(comm)
        graph, stream = torch.cuda.CUDAGraph(), green.Stream()
        with torch.cuda.stream(stream):
            # A call is refused if its communicator has more blocks than the context has room for.
            nccl.add(comm, x)
            nccl.add(child, x)
            with torch.cuda.graph(graph, stream=stream):
                nccl.add(comm, x)
            graph.replay()
        stream.synchronize()
        del graph
        dist.barrier()
        nccl.CommDestroy(child)
        nccl.CommAbort(comm)
    finally:
        green.pop_context()  # Or the later tests would fail too.
    assert x.eq(8).all()


@pytest.mark.parametrize("blocking", [True, False])
def test_a_graph_and_allocated_memory_outlast_a_suspend(nccl, blocking):
    if not hasattr(nccl.library, "ncclCommSuspend"):
        pytest.skip("this NCCL cannot suspend")
    comm, graph = nccl.join(blocking), torch.cuda.CUDAGraph()
    data, x = nccl.allocate()
    x.fill_(1)
    with torch.cuda.graph(graph):
        nccl.add(comm, x)
    for _ in range(2):
        graph.replay()
        nccl.CommSuspend(comm, SUSPEND_MEM)
        assert nccl.state_of(comm) == 0, nccl.last_error(comm)
        x += 1
        if nccl.rank == 0:
            arguments = data, data, ctypes.c_size_t(1024), F32, SUM, comm, None
            assert nccl.library.ncclAllReduce(*arguments) == INVALID_USAGE
        nccl.CommResume(comm)
        assert nccl.state_of(comm) == 0, nccl.last_error(comm)
    graph.replay()
    nccl.add(comm, x)
    assert x.eq(28).all(), nccl.last_error(comm)
    del graph
    nccl.MemFree(data)
    nccl.CommDestroy(comm)


@pytest.mark.parametrize("legacy", ["0", "1"])
def test_memory_from_cuda_malloc_is_read_in_place_if_nccl_is_told_to_register_it(
    nccl, legacy, monkeypatch, capfd
):
    monkeypatch.setenv("NCCL_LEGACY_CUDA_REGISTER", legacy)
    monkeypatch.setenv("USERBUFFERS_ALGORITHM", "two-shot")
    monkeypatch.setenv("USERBUFFERS_LOG", "calls")
    comm, x, handle = nccl.join(), nccl.ones(1 << 16), Handle()
    data, total = nccl.allocate(x.numel())

    def is_staged():
        total.zero_()
        capfd.readouterr()
        nccl.add(comm, x, output=data)
        assert total.eq(2).all()
        (line,) = (one for one in capfd.readouterr().err.splitlines() if "all_reduce" in one)
        return "staged" in line

    nccl.CommRegister(comm, Handle(x.data_ptr()), ctypes.c_size_t(x.nbytes), ctypes.byref(handle))
    assert is_staged() == (legacy == "0")
    nccl.CommDeregister(comm, handle)
    assert is_staged()
    nccl.MemFree(data)
    nccl.CommDestroy(comm)


def join_in_one_thread(nccl, size):
    ordinals, handles = [i % torch.cuda.device_count() for i in range(size)], (Handle * size)()
    nccl.CommInitAll(handles, size, (ctypes.c_int * size)(*ordinals))
    return [Handle(comm) for comm in handles]


def start_sum_in_one_thread(nccl, comms):
    """Rank i gives i + 1. Returns what waits for the outputs, and joins them."""
    gpus = torch.cuda.device_count()
    parts = [torch.full((1024,), i + 1.0, device=f"cuda:{i % gpus}") for i in range(len(comms))]
    streams = [torch.cuda.Stream(part.device) for part in parts]
    for part in parts:
        torch.cuda.synchronize(part.device)
    nccl.GroupStart()
    for comm, part, stream in zip(comms, parts, streams, strict=True):
        nccl.add(comm, part, stream)
    nccl.GroupEnd()

    def finish():
        for stream in streams:
            stream.synchronize()
        return torch.cat([part.cpu() for part in parts])

    return finish


def test_one_thread_drives_two_ranks(nccl):
    if nccl.rank == 0:
        comms = join_in_one_thread(nccl, 2)
        assert start_sum_in_one_thread(nccl, comms)().eq(3).all()
        for comm in comms:
            nccl.CommDestroy(comm)
    dist.barrier()


def test_a_shrink_ends_the_wait_for_a_rank_and_the_rest_are_carried_again(nccl, monkeypatch, capfd):
    monkeypatch.setenv("USERBUFFERS_LOG", "calls")
    if nccl.rank == 0:
        *parents, absent = join_in_one_thread(nccl, 3)
        children, excluded = [Handle(), Handle()], (ctypes.c_int * 1)(2)
        finish_waiting = start_sum_in_one_thread(nccl, parents)
        nccl.GroupStart()
        for parent, child in zip(parents, children, strict=True):
            nccl.CommShrink(parent, excluded, 1, ctypes.byref(child), None, SHRINK_ABORT)
        nccl.GroupEnd()
        assert finish_waiting().isnan().all()
        for comm in [*parents, absent]:
            nccl.CommAbort(comm)
        capfd.readouterr()
        assert start_sum_in_one_thread(nccl, children)().eq(3).all()
        assert capfd.readouterr().err.count("all_reduce") == 2
        for comm in children:
            nccl.CommDestroy(comm)
    dist.barrier()


def test_two_waiting_communicators_abort_at_once_and_a_live_graph_then_gives_nan(nccl):
    comms, parts = [nccl.join(), nccl.join()], [nccl.ones(), nccl.ones()]
    graph, x, seconds = torch.cuda.CUDAGraph(), nccl.ones(), []
    with torch.cuda.graph(graph):
        nccl.add(comms[0], x)
    graph.replay()
    assert x.eq(2).all()
    if nccl.rank == 0:
        for comm, part in zip(comms, parts, strict=True):
            nccl.add(comm, part, torch.cuda.Stream())
        for comm in comms:
            start = time.monotonic()
            nccl.CommAbort(comm)
            seconds.append(time.monotonic() - start)
    dist.barrier()  # Before rank 0 can fail, or rank 1 would wait for it.
    if nccl.rank == 0:
        assert max(seconds) < 2, seconds
        torch.cuda.synchronize()
        graph.replay()
        assert all(one.isnan().all() for one in [*parts, x])
    else:
        time.sleep(0.5)
        for comm in comms:
            assert nccl.state_of(comm) == REMOTE_ERROR
            nccl.CommAbort(comm)
