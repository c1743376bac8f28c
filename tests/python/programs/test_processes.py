"""What ends a process: Ctrl-C, a failure under an engine, and a plain exit."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import time

import pytest
import torch

START = """
import signal, sys, torch, torch.distributed as dist, userbuffers
signal.signal(signal.SIGINT, signal.default_int_handler)
rank, store, device = int(sys.argv[1]), sys.argv[2], sys.argv[3]
dist.init_process_group(sys.argv[4], f"file://{store}", rank=rank, world_size=2)
ops = torch.ops.userbuffers
"""


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture
def launch(tmp_path):
    """Starts two ranks, whose output and errors come through one pipe each."""
    ranks = []

    def start(program, device, backend="gloo"):
        for rank in "01":
            text = START + textwrap.dedent(program)
            command = [sys.executable, "-u", "-c", text, rank, tmp_path / "store", device, backend]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            ranks.append(subprocess.Popen(command, text=True, stderr=subprocess.STDOUT, **pipes))
        return ranks

    yield start
    for process in ranks:
        process.kill()
        process.communicate()


def signal_once_waiting(process, number):
    seen = ""
    for line in process.stdout:
        seen += line
        if line == "waiting\n":
            time.sleep(0.5)
            process.send_signal(number)
            return
    pytest.fail(seen)


def finish(process):
    """Its status and output. That takes far less than the time-out of 300 s."""
    output, _ = process.communicate("\n", timeout=90)
    return process.returncode, output


def test_ctrl_c_ends_a_wait_and_tells_the_peers(launch, device):
    waiter, absentee = launch(
        """
        manager = userbuffers.initialize(device=device)
        x = torch.ones(8, device=device)
        if rank == 1:
            input()
        print("waiting")
        ops.all_reduce(x)
        manager.synchronize()
        """,
        device,
    )
    signal_once_waiting(waiter, signal.SIGINT)
    status, output = finish(waiter)
    assert status == -signal.SIGINT, output
    assert output.endswith("KeyboardInterrupt\n")
    assert "RuntimeError" not in output
    assert "rank 0 aborted: KeyboardInterrupt" in finish(absentee)[1]


def test_a_handler_that_does_not_raise_lets_the_wait_go_on(launch):
    waiter, latecomer = launch(
        """
        signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
        userbuffers.initialize(device=device)
        input() if rank == 1 else print("waiting")
        print(ops.all_reduce(torch.ones(())))
        """,
        "cpu",
    )
    signal_once_waiting(waiter, signal.SIGUSR1)
    assert waiter.stdout.readline() == "handled\n"
    assert finish(latecomer)[0] == 0
    assert finish(waiter) == (0, "tensor(2.)\n")


def test_ctrl_c_ends_a_start_up(launch):
    waiter, _ = launch(
        """
        input() if rank == 1 else print("waiting")
        userbuffers.initialize(device=device)
        """,
        "cpu",
    )
    signal_once_waiting(waiter, signal.SIGINT)
    status, output = finish(waiter)
    assert status == -signal.SIGINT, output
    assert output.endswith("KeyboardInterrupt\n")


def test_ctrl_c_ends_a_reserve_and_tells_the_peer(launch):
    waiter, absentee = launch(
        """
        manager = userbuffers.initialize(device=device)
        input() if rank == 1 else print("waiting")
        manager.reserve("1M")
        """,
        "cpu",
    )
    signal_once_waiting(waiter, signal.SIGINT)
    status, output = finish(waiter)
    assert status == -signal.SIGINT, output
    assert output.endswith("KeyboardInterrupt\n")
    assert "rank 0" in finish(absentee)[1].splitlines()[-1]


def test_a_start_up_times_out(launch):
    waiter, _ = launch(
        """
        input() if rank == 1 else None
        userbuffers.initialize(device=device, timeout=0.5)
        """,
        "cpu",
    )
    status, output = finish(waiter)
    assert status == 1
    assert "not every rank arrived within 0.5 s: no word from rank 1" in output.splitlines()[-1]


def test_an_engines_worker_ends_when_a_call_fails_unseen(launch, device):
    """On a GPU the call is a replay, and on the host the worker swallows the exception."""
    worker, peer = launch(
        """
        import contextlib, time
        from userbuffers.engines import CustomAllreduce
        comm = CustomAllreduce(dist.group.WORLD, device)
        x = torch.ones(8, device=device)
        if rank == 1:
            sys.exit()
        if device == "cuda":
            graph = torch.cuda.CUDAGraph()
            with comm.capture(), torch.cuda.graph(graph):
                comm.custom_all_reduce(x)
            graph.replay()
        else:
            with contextlib.suppress(RuntimeError):
                comm.custom_all_reduce(x)
        time.sleep(300)
        """,
        device,
    )
    assert finish(peer)[0] == 0
    status, output = finish(worker)
    assert status == 1
    assert "this worker ends: rank 1 has died or left" in output


def test_an_engine_cannot_read_the_result_of_a_step_that_failed(launch, device):
    """The worker's watcher is stopped, so it is as late as it could ever be."""
    worker, peer = launch(
        """
        from userbuffers.engines import CustomAllreduce
        comm = CustomAllreduce(dist.group.WORLD, device)
        x = torch.ones(8 + rank, device=device)
        if rank == 0:
            comm.manager._watcher.stop()
        if device == "cuda":
            graph = torch.cuda.CUDAGraph()
            with comm.capture(), torch.cuda.graph(graph):
                logits = comm.custom_all_reduce(x)
            graph.replay()
        else:
            logits = comm.custom_all_reduce(x)
        print(f"sampled token {logits.argmax().item()}")
        """,
        device,
    )
    status, output = finish(worker)
    assert status == 1, output
    assert not re.search(r"sampled token \d", output)
    assert "this worker ends: in call" in output
    assert finish(peer)[0] == 1


def test_an_engines_worker_ends_although_another_thread_keeps_the_gil(launch):
    worker, _ = launch(
        """
        import ctypes, time
        from userbuffers.engines import CustomAllreduce
        comm = CustomAllreduce(dist.group.WORLD, device)
        if rank == 1:
            time.sleep(0.5)
            comm.manager.abort("enough")
        ctypes.PyDLL(None).sleep(300)
        """,
        "cpu",
    )
    status, output = finish(worker)
    assert status == 1
    assert "this worker ends: rank 1 aborted: enough" in output


def test_a_forked_child_does_not_end_its_parents_watch(launch):
    ranks = launch(
        """
        import os, queue
        errors = queue.Queue()
        manager = userbuffers.initialize(device=device, on_error=errors.put)
        if os.fork() == 0:
            userbuffers.finalize()
            os._exit(0)
        assert os.wait()[1] == 0
        assert ops.all_reduce(torch.ones(())).item() == 2
        dist.barrier()
        manager.abort("enough")
        print(errors.get(timeout=30))
        """,
        "cpu",
    )
    for status, output in map(finish, ranks):
        assert status == 0, output
        assert output.endswith("aborted: enough\n")


def test_a_process_exits_cleanly_with_everything_still_alive(launch, device):
    ranks = launch(
        """
        manager = userbuffers.initialize(device=device, on_error=print)
        kept = ops.all_reduce(ops.create_userbuffers_tensor((8,), torch.float32).fill_(1))
        if device == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph), torch.cuda.use_mem_pool(manager.mem_pool):
                pooled = ops.all_reduce(kept + 1)
            graph.replay()
        manager.synchronize()
        print(kept.sum().item())
        """,
        device,
    )
    for status, output in map(finish, ranks):
        assert status == 0, output
        assert output.endswith("16.0\n")


@pytest.mark.parametrize(
    "work", ["pass", "torch.compile(torch.neg, backend='aot_eager')(x)"], ids=["eager", "compiled"]
)
def test_no_thread_of_a_destroyed_group_lives_into_the_interpreters_end(work):
    program = f"""
        import atexit, pathlib

        def gloo_threads():
            names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
            print(any("gloo" in name for name in names))

        atexit.register(gloo_threads)  # It runs last.
        import torch, torch.distributed as dist, userbuffers

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        userbuffers.initialize(device="cpu")
        x = torch.ops.userbuffers.all_reduce(torch.ones(1))
        {work}
        gloo_threads()
        dist.destroy_process_group()
        """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90, check=False)
    assert (done.returncode, done.stdout) == (0, "True\nFalse\n"), done.stderr


def test_the_backend_names_a_rank_that_was_killed(launch, device):
    is_under_mps = "CUDA_MPS_PIPE_DIRECTORY" in os.environ or os.path.exists("/tmp/nvidia-mps")
    if device == "cuda" and is_under_mps:
        pytest.skip("killing a client of MPS can harm the others")
    survivor, victim = launch(
        """
        x = torch.ones(8, device=device)
        dist.all_reduce(x)
        listening = dist.irecv(torch.ones(1), 1 - rank)
        dist.barrier()
        print("waiting")
        if rank == 1:
            input()
        try:
            listening.wait()
        except userbuffers.Error as error:
            print("receive:", error.code.name, error.rank)
        dist.all_reduce(x)
        print("sum:", x.tolist())
        dist.destroy_process_group()
        """,
        device,
        "userbuffers",
    )
    signal_once_waiting(victim, signal.SIGKILL)
    status, output = finish(survivor)
    assert "receive: PEER_LOST 1" in output
    if status == 0:  # The call only enqueued, and no other came after it.
        assert device == "cuda", output
        assert "sum: [nan, " in output, output
        assert "A collective on the GPU has failed: rank 1 has died" in output
    else:
        assert re.search("BackendError: rank 1 has died", output), output


def test_a_barrier_raises_the_failure_of_a_message(launch, device):
    ranks = launch(
        """
        x = torch.ones(8 + rank, device=device)
        try:
            dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
            dist.barrier()
        except dist.DistBackendError as error:
            print("raised", error.code.name)
        """,
        device,
        "userbuffers",
    )
    assert "raised MISMATCH" in finish(ranks[1])[1]


@pytest.mark.parametrize("call", ["dist.all_reduce(x)", "dist.recv(x, 1)"])
def test_ctrl_c_ends_a_call_of_the_backend(launch, call):
    waiter, _ = launch(
        f"""
        x = torch.ones(8)
        if rank == 1:
            input()
        print("waiting")
        {call}
        """,
        "cpu",
        "userbuffers",
    )
    signal_once_waiting(waiter, signal.SIGINT)
    status, output = finish(waiter)
    assert status == -signal.SIGINT, output
    assert output.endswith("KeyboardInterrupt\n")


def test_a_program_may_exit_with_calls_of_the_backend_under_way(launch, device):
    ranks = launch(
        """
        x, y = (torch.full((1 << 20,), rank + 1.0, device=device) for _ in range(2))
        dist.irecv(torch.ones(1), 1 - rank, tag=1)
        work = dist.all_reduce(x, async_op=True)
        if rank == 0:
            dist.isend(y, 1)
        else:
            dist.recv(y, 0)
            work.wait()
            print(x.max().item(), y.max().item())
        """,
        device,
        "userbuffers",
    )
    assert [finish(process) for process in ranks] == [(0, ""), (0, "3.0 1.0\n")]


def test_the_import_leaves_groups_of_other_backends_as_they_were(launch):
    program = "print(dist.group.WORLD.name()); dist.barrier(); dist.destroy_process_group()"
    assert [finish(process) for process in launch(program, "cpu", "cpu:gloo")] == [
        (0, "gloo\n")
    ] * 2
