"""Each time is a median, of the slowest rank."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

Work = Callable[[], object]


def meet(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
    dist.all_reduce(torch.zeros(1))


def slowest(samples: list[float]) -> float:
    times = torch.tensor(samples, dtype=torch.float64)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return float(statistics.median(times.tolist()))


def as_graph(work: Callable[[], torch.Tensor], device: torch.device) -> tuple[Work, torch.Tensor]:
    """What repeats `work`, and a copy of its result. On the host there is no graph."""
    result = work()
    if device.type == "cpu":
        return work, result.clone()
    meet(device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    meet(device)
    graph.replay()
    return graph.replay, result.clone()


def elapsed(works: list[Work], rounds: int, device: torch.device, repeats: int = 5) -> list[float]:
    """Microseconds for each. They take turns, so that a drifting clock favours none."""
    samples: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        for work, times in zip(works, samples, strict=True):
            meet(device)
            work()  # It brings the ranks into step.
            if device.type == "cuda":
                start = torch.cuda.Event(enable_timing=True)
                end = torch.cuda.Event(enable_timing=True)
                start.record()
                on_host(work, repeats)
                end.record()
                end.synchronize()
                times.append(start.elapsed_time(end) * 1000 / repeats)
            else:
                times.append(on_host(work, repeats))
    return [slowest(times) for times in samples]


def on_host(work: Work, repeats: int) -> float:
    """Microseconds of the calling thread for each call."""
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) * 1e6 / repeats


def host_time(work: Work, rounds: int, device: torch.device) -> float:
    """A batch is short enough never to fill the GPU's queue."""
    samples = []
    for _ in range(rounds + 1):
        meet(device)
        samples.append(on_host(work, 100))
    return slowest(samples[1:])
