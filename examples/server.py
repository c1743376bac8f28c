"""A small server that loses a worker, replaces it, and carries on.

    python examples/server.py

A supervisor starts the workers and holds a store, which outlives any of them. Each worker has a
slice of one layer, and a step is a matrix product and an all-reduce. On GPUs the step is a CUDA
graph, which the survivors never capture again. One worker kills itself on the way.
"""

import argparse
import datetime
import multiprocessing
import multiprocessing.connection
import os
import signal
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

import userbuffers

HOST = "127.0.0.1"
STEPS, FATAL_STEP = 20, 8
BATCH, HIDDEN = 4, 256
LOADING_TIME = datetime.timedelta(minutes=10)  # The most that a replacement takes to get ready.
RECOVERABLE = (
    userbuffers.ErrorCode.PEER_LOST,
    userbuffers.ErrorCode.TIMEOUT,
    userbuffers.ErrorCode.ABORTED,
)
ops = torch.ops.userbuffers


def numbers(seed: int, *shape: int) -> Tensor:
    """Small whole numbers, whose sums are exact."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed)).float()


class Model:
    """This rank's slice of the layer. A newcomer builds it alone, in the same way."""

    def __init__(self, manager: userbuffers.UserBuffersManager) -> None:
        self.manager = manager
        self.columns = manager.owned_rows(HIDDEN)
        self.weight = numbers(STEPS, HIDDEN, HIDDEN)[:, self.columns].to(manager.device)
        self.input = self.weight.new_zeros(BATCH, self.weight.shape[1])
        self.output = self.forward()
        self.graph = None
        if manager.device.type == "cuda":
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.output = self.forward()

    def forward(self) -> Tensor:
        output: Tensor = ops.all_reduce(ops.linear(self.input, self.weight))
        return output

    def answer(self, request: Tensor) -> Tensor:
        self.input.copy_(request[:, self.columns])
        if self.graph is None:
            self.output = self.forward()
        else:
            self.graph.replay()
        self.manager.synchronize()  # A replay that fails raises nothing by itself.
        return self.output.cpu()


def rejoin(manager: userbuffers.UserBuffersManager, store: TCPStore, step: int) -> int:
    """Recovers, and gives the earliest step that any rank has not finished.

    A call can end on one rank and fail on another, so the survivors may be a step apart.
    """
    manager.recover(store, timeout=LOADING_TIME)
    earliest = ops.all_reduce(torch.tensor([step], device=manager.device), op="min")
    manager.synchronize()
    return int(earliest)


def work(rank: int, ranks: int, port: int, is_newcomer: bool) -> None:
    store = TCPStore(HOST, port)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)

    if is_newcomer:
        blueprint = store.get(f"blueprint/{rank}")
        manager = userbuffers.initialize_newcomer(blueprint, device=device, heap_size="16M")
    else:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
        manager = userbuffers.initialize(device=device, heap_size="16M")
        store.set(f"blueprint/{rank}", manager.blueprint())  # type: ignore[arg-type]
    model = Model(manager)

    # A newcomer knows no step, so it leaves the choice to the survivors.
    step = rejoin(manager, store, STEPS) if is_newcomer else 0
    while step < STEPS:
        if step == FATAL_STEP and rank == ranks - 1 and not is_newcomer:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            answer = model.answer(numbers(step, BATCH, HIDDEN))
        except RuntimeError:
            if not has_lost_a_peer(manager):
                raise
            step = rejoin(manager, store, step)
            if rank == 0:
                print(f"The workers have recovered, and resume from step {step}", flush=True)
            continue
        if rank == 0:
            store.set(f"answer/{step}", str(answer.int().tolist()))
        step += 1

    if not is_newcomer:
        dist.destroy_process_group()


def has_lost_a_peer(manager: userbuffers.UserBuffersManager) -> bool:
    """An operator raises a plain RuntimeError, and `check` tells its cause."""
    try:
        manager.check()
    except userbuffers.Error as error:
        return error.code in RECOVERABLE
    return False


def supervise(ranks: int) -> None:
    store = TCPStore(HOST, 0, is_master=True, wait_for_workers=False)
    context = multiprocessing.get_context("spawn")
    workers: dict[Any, tuple[int, BaseProcess]] = {}  # By their sentinels.

    def start(rank: int, is_newcomer: bool) -> None:
        arguments = (rank, ranks, store.port, is_newcomer)
        worker = context.Process(target=work, args=arguments, daemon=True)
        worker.start()
        workers[worker.sentinel] = rank, worker

    for rank in range(ranks):
        start(rank, is_newcomer=False)
    while workers:
        rank, worker = workers.pop(multiprocessing.connection.wait(list(workers))[0])
        worker.join()
        if worker.exitcode == -signal.SIGKILL:
            print(f"Worker {rank} was killed, so another takes its place", flush=True)
            start(rank, is_newcomer=True)
        elif worker.exitcode != 0:
            raise SystemExit(f"Worker {rank} has failed")

    for step in range(STEPS):
        expected = numbers(step, BATCH, HIDDEN) @ numbers(STEPS, HIDDEN, HIDDEN).T
        if store.get(f"answer/{step}").decode() != str(expected.int().tolist()):
            raise SystemExit(f"The answer of step {step} is wrong")
    print(f"All {STEPS} answers are right")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=3, choices=range(2, 9))
    supervise(parser.parse_args().workers)
