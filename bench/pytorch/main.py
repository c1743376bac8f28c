"""Times a decode step and an eager call, against torch.distributed and symmetric memory.

torchrun --standalone --nproc-per-node 4 bench/pytorch/main.py
"""

import argparse
import functools
import itertools
import sys

import contenders
import timing
import torch
import torch.distributed as dist
from decode import Model
from progress import watched

import userbuffers

# Contenders round differently, and the layers carry that along.
MOST_DEVIATION = 0.1
GPU_PEERS = {"nccl-window": contenders.nccl_window, "symm": contenders.symmetric_memory}


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def enter_field(peers: list[str], count: int, device: torch.device) -> list[contenders.Contender]:
    """The first is the reference."""
    field = contenders.plain(count, device) + contenders.ours(count, device)
    for peer in peers if device.type == "cuda" else []:
        try:
            field += GPU_PEERS[peer](count, device)
        except RuntimeError as error:
            say(f"# {peer} is left out: {str(error).splitlines()[0]}")
    return field


def compare_eager_calls(rounds: int, device: torch.device) -> None:
    ops = torch.ops.userbuffers
    plain = torch.zeros(8192, dtype=contenders.DTYPE, device=device)
    in_heap = ops.create_userbuffers_tensor(plain.shape, plain.dtype).zero_()
    calls: dict[str, timing.Work] = {
        "all_reduce_out": lambda: ops.all_reduce_out(plain, plain),
        "all_reduce": lambda: ops.all_reduce(plain),
        "all_reduce, in the heap": lambda: ops.all_reduce(in_heap),
        "torch.distributed.all_reduce": lambda: dist.all_reduce(plain),
    }
    say("# Microseconds of the calling thread, for an eager call of 16 KiB")
    for name, call in calls.items():
        say(f"{name:<30} {timing.host_time(call, rounds, device):8.1f}")


def compare_steps(
    model: Model, field: list[contenders.Contender], batch: int, rounds: int, device: torch.device
) -> bool:
    """Gives whether all contenders computed the same."""
    works, results = {}, {}
    for contender, with_gemms in itertools.product(field, [True, False]):
        name = contender.name if with_gemms else f"{contender.name} without GEMMs"
        step = functools.partial(model.step, contender, batch, with_gemms)
        with watched(f"the first steps of {name}"):
            works[name], results[name] = timing.as_graph(step, device)
    times = timing.elapsed(works, rounds, device)

    reference = results[field[0].name].float()
    deviations = [float((results[one.name] - reference).norm() / reference.norm()) for one in field]
    for one, deviation in zip(field, deviations, strict=True):
        whole, bare = times[one.name], times[f"{one.name} without GEMMs"]
        say(f"{batch:7} {one.name:>15} {whole:10.0f} {bare:14.0f} {deviation:10.4f}")
    return all(deviation < MOST_DEVIATION for deviation in deviations)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--peers", nargs="*", default=list(GPU_PEERS), choices=list(GPU_PEERS))
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    arguments = parser.parse_args()

    on_gpu = arguments.device == "cuda"
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    manager = userbuffers.initialize(device="local-rank" if on_gpu else "cpu", timeout=60)
    device, largest = manager.device, max(arguments.batches)
    if on_gpu:
        torch.cuda.set_device(device)
        say(f"# {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    compare_eager_calls(arguments.rounds, device)

    field = enter_field(arguments.peers, largest * arguments.hidden, device)
    model = Model(
        arguments.layers, arguments.hidden, largest, manager.rank, manager.world_size, device
    )
    say(f"# Microseconds for a step of {arguments.layers} layers on {manager.world_size} ranks")
    say(f"# {'batch':>5} {'contender':>15} {'step':>10} {'without GEMMs':>14} {'deviation':>10}")
    with userbuffers.GraphPool(manager):
        agreed = [
            compare_steps(model, field, batch, arguments.rounds, device)
            for batch in arguments.batches
        ]
    manager.synchronize()
    timing.meet(device)
    dist.destroy_process_group()
    if not all(agreed):
        say("# The contenders' results differ")
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
