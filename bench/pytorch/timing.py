"""Each time is a median, of the slowest rank."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from progress import watched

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
    meet(device)
    return graph.replay, result.clone()


def elapsed(works: dict[str, Work], rounds: int, device: torch.device) -> dict[str, float]:
    """Microseconds for each. They take turns, so that a drifting clock favours none."""
    samples: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            with watched(name):
                meet(device)
                work()  # It brings the ranks into step.
                samples[name].append((on_gpu if device.type == "cuda" else on_host)(work, 5))
    return {name: slowest(times) for name, times in samples.items()}


def on_gpu(work: Work, repeats: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    on_host(work, repeats)
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1000 / repeats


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
