"""Registering tensors of PyTorch's own allocator. Peers map them only on CUDA."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from support import assert_same, error_of, everyones, in_heap, ops, parts, total
from torch._subclasses import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef

import userbuffers
from userbuffers import ErrorCode

LARGE = (6 << 20,)  # Too many for packets, and for the 20 MiB segments that tensors share.


def assert_sums(manager, tensor, seed, reduce=ops.all_reduce):
    inputs = parts(tensor.shape, seed=seed)
    tensor.copy_(inputs[manager.rank])
    assert_same(reduce(tensor), total(inputs))
    manager.check()


def assert_in_step(manager):
    manager.register_memory().close()
    assert_sums(manager, torch.empty(8, device=manager.device), seed=0)


@pytest.fixture
def mapping_manager(gpu_manager, peers):
    settings = os.getenv("PYTORCH_ALLOC_CONF", "") + os.getenv("PYTORCH_CUDA_ALLOC_CONF", "")
    if "expandable_segments:True" in settings or torch.cuda.get_allocator_backend() != "native":
        pytest.skip("peers cannot map this allocator's memory")
    gc.collect()
    torch.cuda.empty_cache()
    return gpu_manager


def test_ranks_may_pass_different_numbers_of_tensors_of_any_strides(manager):
    x = torch.empty(LARGE, device=manager.device)
    views = [x[1::2], x[:1].expand(1 << 40), x.view(3, -1).t(), x[:0], x.new_empty(0)]
    with manager.register_memory(*views * manager.rank) as registration:
        assert isinstance(registration, userbuffers.Registration)
        is_mapped = manager.device.type == "cuda" and manager.rank > 0
        assert is_mapped or registration.mapped_bytes == 0
        assert_sums(manager, x, seed=1)
    assert_sums(manager, x, seed=2)


def test_the_heap_and_a_lack_of_graphs_leave_nothing_to_map(manager):
    gc.collect()
    x = in_heap(torch.ones(1000))
    assert manager.register_memory(x, x[1:].expand(2, -1)).mapped_bytes == 0
    assert manager.register_graph_inputs().mapped_bytes == 0
    assert_sums(manager, x, seed=1)


@pytest.mark.parametrize("ending", ["close", "with", "collection", "cycle", "finalize first"])
def test_storages_live_exactly_until_the_registration_ends(start, device, ending):
    manager = start(device)
    tensors = [torch.ones(8, device=device)[2:] for _ in range(2)]
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
    registration = manager.register_memory(*tensors)
    del tensors
    if ending == "finalize first":
        userbuffers.finalize()
    gc.collect(1)
    assert not any(storage.expired() for storage in storages)

    if ending == "with":
        with pytest.raises(KeyError), registration:
            raise KeyError
    elif ending == "collection":
        del registration
    elif ending == "cycle":
        owner = torch.ones(1)
        owner.itself, owner.registration = owner, registration
        del owner, registration
        gc.collect()
    else:
        registration.close()
        registration.close()
        assert (registration.mapped_bytes, repr(registration)) == (0, "<Registration, closed>")
    assert all(storage.expired() for storage in storages)


def freed(device):
    tensor = torch.ones(8, device=device)
    tensor.untyped_storage().resize_(0)
    return tensor


def fake(device):
    with FakeTensorMode():
        return torch.empty(8, device=device)


class Wrapper(torch.Tensor):
    """Has no storage, like a DTensor."""

    @classmethod
    def __torch_dispatch__(cls, *_):
        return NotImplemented


BAD_TENSORS = {
    "list": (
        lambda device: [torch.ones(1, device=device)],
        "has the type list, but must be a tensor",
    ),
    "meta": (lambda _: torch.ones(1, device="meta"), "is on meta, but the manager is on"),
    "sparse": (lambda device: torch.ones(1, device=device).to_sparse(), "has the layout"),
    "freed": (freed, "has no memory"),
    "fake": (fake, "has no memory"),
    "wrapper": (
        lambda device: torch.Tensor._make_wrapper_subclass(Wrapper, (8,), device=device),
        "has no ",
    ),
}


@pytest.mark.parametrize("kind", BAD_TENSORS)
def test_one_ranks_bad_tensor_is_named_on_all_and_leaves_them_in_step(manager, kind):
    make, complaint = BAD_TENSORS[kind]
    last = manager.world_size - 1
    tensors = [torch.ones(1, device=manager.device)]
    if manager.rank == last:
        tensors.append(make(manager.device))
    error = error_of(manager.register_memory, *tensors)
    assert (error.code, error.rank) == (ErrorCode.INVALID_ARGUMENT, last)
    assert f"tensors[1] {complaint}" in str(error)
    assert_in_step(manager)


def test_a_finalized_manager_refuses_and_its_peers_do_not_wait(start):
    manager = start("cpu")
    dist.barrier()
    if manager.rank == 0:
        userbuffers.finalize()
    for call in [manager.register_memory, manager.register_graph_inputs]:
        error = error_of(call)
        if manager.rank == 0:
            assert error.code == ErrorCode.INVALID_STATE
            assert "finalized" in str(error)
        else:
            assert (error.code, error.rank) == (ErrorCode.PEER_LOST, 0)
    dist.barrier()


def test_other_threads_run_while_a_registration_waits(start, peers):
    """The peers come only once rank 0's other thread has met them."""
    manager, met = start("cpu"), []
    other = threading.Timer(0.3, lambda: met.append(everyones(os.getpid())))
    other.start()
    if manager.rank != 0:
        other.join()
    manager.register_memory().close()
    other.join()
    assert len(set(met[0])) == manager.world_size


@pytest.mark.parametrize("call", ["register_memory", "register_graph_inputs"])
def test_ctrl_c_ends_the_wait_and_tells_the_peers(start, peers, call):
    manager = start("cpu")
    began = time.monotonic()
    if manager.rank == 0:
        before = signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            getattr(manager, call)()
        signal.signal(signal.SIGALRM, before)
    dist.barrier()
    if manager.rank != 0:
        assert error_of(getattr(manager, call)).rank == 0
    assert time.monotonic() - began < 60  # The time-out is twice that.
    dist.barrier()


def test_a_process_may_exit_with_registrations_open(device):
    program = f"""
import torch, torch.distributed as dist, userbuffers
alone, kept = dist.ProcessGroup(dist.HashStore(), 0, 1), []
for name in ["finalized", "live"]:
    manager = userbuffers.initialize(alone, name=name, device="{device}", heap_size="1M", log="off")
    kept += [manager.register_memory(torch.ones(8, device="{device}"))]
userbuffers.finalize("finalized")
"""
    if dist.get_rank() == 0:
        result = subprocess.run(
            [sys.executable, "-c", program],
            capture_output=True,
            text=True,
            timeout=100,
            check=False,
        )
        assert result.returncode == 0, result.stderr
        assert "Traceback" not in result.stderr
    dist.barrier()


def test_a_tensor_of_another_device_is_refused(start, gpu):
    on_gpu, on_host = start(gpu, name="gpu"), start("cpu", name="host")
    assert "is on cpu" in str(error_of(on_gpu.register_memory, torch.ones(1)))
    assert "is on cuda" in str(error_of(on_host.register_memory, torch.ones(1, device=gpu)))


@pytest.mark.parametrize("call", ["register_memory", "register_graph_inputs"])
def test_one_ranks_call_during_a_capture_is_refused_on_all(gpu_manager, call):
    x, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    if gpu_manager.rank == 0:
        with torch.cuda.graph(graph):
            error = error_of(getattr(gpu_manager, call))
            x += 1
        graph.replay()
        assert x.item() == 1
    else:
        error = error_of(getattr(gpu_manager, call))
    assert (error.code, error.rank) == (ErrorCode.INVALID_STATE, 0)
    assert "during a graph capture" in str(error)
    assert_in_step(gpu_manager)


def into_the_heap(tensor):
    """With this output, `staged_calls` tells whether peers could reach the input."""
    output = ops.create_userbuffers_tensor(tensor.shape, tensor.dtype)
    ops.all_reduce_out(tensor, output)
    return output


def test_a_tensor_of_pytorchs_allocator_is_mapped_and_read_in_place(mapping_manager):
    manager, x = mapping_manager, torch.empty(LARGE, device="cuda")
    with manager.register_memory(x) as registration:
        assert registration.mapped_bytes >= x.nbytes
        assert manager.register_memory(x, x[5::2]).mapped_bytes == registration.mapped_bytes
        assert_sums(manager, x, seed=1, reduce=into_the_heap)
        assert manager.usage().staged_calls == 0
    assert registration.mapped_bytes == 0
    assert_sums(manager, x, seed=2, reduce=into_the_heap)
    assert manager.usage().staged_calls == 1


def test_a_graph_is_right_before_during_and_after_the_registration_of_its_inputs(mapping_manager):
    manager, x = mapping_manager, torch.empty(LARGE, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ops.all_reduce(x.clone())

    def replay(_):
        graph.replay()
        return result

    assert_sums(manager, x, seed=1, reduce=replay)
    with manager.register_graph_inputs() as registration:
        assert registration.mapped_bytes >= x.nbytes
        assert_sums(manager, x, seed=2, reduce=replay)
    assert_sums(manager, x, seed=3, reduce=replay)


@pytest.mark.parametrize("is_closed", [True, False], ids=["closed", "freed while registered"])
def test_a_new_tensor_at_a_freed_address_is_not_read_through_the_old_mapping(
    mapping_manager, is_closed
):
    manager, x = mapping_manager, torch.empty(LARGE, device="cuda")
    registration, address = manager.register_memory(x), x.data_ptr()
    assert registration.mapped_bytes >= x.nbytes
    assert_sums(manager, x, seed=1, reduce=into_the_heap)
    dist.barrier()
    if is_closed:
        registration.close()
    else:
        x.untyped_storage().resize_(0)
    del x
    torch.cuda.empty_cache()
    x = torch.empty(LARGE, device="cuda")
    is_reused = everyones(x.data_ptr() == address)
    assert_sums(manager, x, seed=2, reduce=into_the_heap)
    assert manager.usage().staged_calls == 1
    if not any(is_reused):
        pytest.skip("CUDA gave no rank the same address again")
