"""What only a GPU and the real NCCL can show of ub-run. Two ranks run these tests under it."""

import ctypes
import os
import time

import pytest
import torch
import torch.distributed as dist

F32, SUM, IN_PROGRESS, REMOTE_ERROR = 7, 0, 7, 6
Handle = ctypes.c_void_p


class UniqueId(ctypes.Structure):
    _fields_ = [("data", ctypes.c_byte * 128)]


class Config(ctypes.Structure):
    """The oldest form of ncclConfig_t, which every later NCCL takes."""

    _fields_ = [
        ("size", ctypes.c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("blocking", ctypes.c_int),
    ]


class Nccl:
    def __init__(self, library, device):
        self.library, self.device, self.rank = library, device, dist.get_rank()

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self.library, f"nccl{name}")(*arguments)
            assert result in (0, IN_PROGRESS), name

        return call

    def state_of(self, comm):
        state = ctypes.c_int(IN_PROGRESS)
        while state.value == IN_PROGRESS:
            self.CommGetAsyncError(comm, ctypes.byref(state))
        return state.value

    def join(self, blocking=True):
        own, comm = UniqueId(), Handle()
        self.GetUniqueId(ctypes.byref(own))
        ids = [bytes(own)]
        dist.broadcast_object_list(ids, 0)
        config = Config(ctypes.sizeof(Config), 0xCAFEBEEF, 21400, blocking)
        first = UniqueId.from_buffer_copy(ids[0])
        self.CommInitRankConfig(ctypes.byref(comm), 2, first, self.rank, ctypes.byref(config))
        assert self.state_of(comm) == 0
        return comm

    def ones(self, count=1024):
        return torch.ones(count, device=self.device)

    def add(self, comm, x, stream=None):
        data, count = Handle(x.data_ptr()), ctypes.c_size_t(x.numel())
        stream = stream or torch.cuda.current_stream(x.device)
        self.AllReduce(data, data, count, F32, SUM, comm, Handle(stream.cuda_stream))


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


def test_a_program_keeps_its_green_context_and_its_sums(nccl):
    cuda, before, current = ctypes.CDLL("libcuda.so.1"), Handle(), Handle()
    x = nccl.ones(1 << 18)
    green = torch.cuda.GreenContext.create(8 if nccl.rank == 0 else 32, nccl.device.index)
    green.set_context()
    cuda.cuCtxGetCurrent(ctypes.byref(before))
    comm, graph, stream = nccl.join(), torch.cuda.CUDAGraph(), green.Stream()
    with torch.cuda.stream(stream):
        nccl.add(comm, x)
        with torch.cuda.graph(graph, stream=stream):
            nccl.add(comm, x)
        graph.replay()
    stream.synchronize()
    del graph
    nccl.CommDestroy(comm)
    cuda.cuCtxGetCurrent(ctypes.byref(current))
    green.pop_context()
    assert current.value == before.value
    assert x.eq(4).all()


def test_one_thread_drives_two_ranks(nccl):
    if nccl.rank == 0:
        ordinals, handles = [0, 1 % torch.cuda.device_count()], (Handle * 2)()
        nccl.CommInitAll(handles, 2, (ctypes.c_int * 2)(*ordinals))
        parts = [torch.full((1024,), i + 1.0, device=f"cuda:{n}") for i, n in enumerate(ordinals)]
        streams = [torch.cuda.Stream(part.device) for part in parts]
        for ordinal in ordinals:
            torch.cuda.synchronize(ordinal)
        nccl.GroupStart()
        for comm, part, stream in zip(handles, parts, streams, strict=True):
            nccl.add(Handle(comm), part, stream)
        nccl.GroupEnd()
        for stream in streams:
            stream.synchronize()
        assert all(part.eq(3).all() for part in parts)
        for comm in handles:
            nccl.CommDestroy(Handle(comm))
    dist.barrier()


def test_two_waiting_communicators_abort_at_once_and_a_live_graph_then_gives_nan(nccl):
    comms, parts = [nccl.join(), nccl.join()], [nccl.ones(), nccl.ones()]
    graph, x = torch.cuda.CUDAGraph(), nccl.ones()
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
            assert time.monotonic() - start < 2
        torch.cuda.synchronize()
        graph.replay()
        assert all(one.isnan().all() for one in [*parts, x])
    dist.barrier()
    if nccl.rank == 1:
        time.sleep(0.5)
        for comm in comms:
            assert nccl.state_of(comm) == REMOTE_ERROR
            nccl.CommAbort(comm)
