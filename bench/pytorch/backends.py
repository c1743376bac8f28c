"""Times torch.distributed's eager all_reduce on the backend "userbuffers", and on gloo or NCCL.

torchrun --standalone --nproc-per-node 2 bench/pytorch/backends.py --device cpu
"""

import argparse
import functools
import os
import statistics
import sys

import timing
import torch
import torch.distributed as dist
from job import say
from sweep import is_right

import userbuffers  # noqa: F401 (it registers the backend)


def all_reduce(group: dist.ProcessGroup, message: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(message, group=group)
    return message


def start_and_wait(group: dist.ProcessGroup, message: torch.Tensor) -> torch.Tensor:
    work = dist.all_reduce(message, group=group, async_op=True)
    assert work is not None
    work.wait()
    return message


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--sizes", type=int, nargs="+", default=[1024 << i for i in range(17)], metavar="BYTES"
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    arguments = parser.parse_args()
    if any(size < 4 or size % 4 for size in arguments.sizes):
        parser.error("--sizes must be positive multiples of 4")

    device, peer = torch.device("cpu"), "gloo"
    if arguments.device == "cuda":
        index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
        device, peer = torch.device("cuda", index), "nccl"
        torch.cuda.set_device(device)
    dist.init_process_group("userbuffers")
    groups = {"userbuffers": dist.group.WORLD, peer: dist.new_group(backend=peer)}

    def checked_calls(size: int) -> dict[str, timing.Work]:
        message, calls = torch.empty(size // 4, device=device), {}
        for name, group in groups.items():
            if not is_right(functools.partial(all_reduce, group), message):
                sys.exit(f"{name} gave a wrong sum of {size} bytes")
            calls[name] = functools.partial(all_reduce, group, message.zero_())
        return dict(calls)

    say(f"# Microseconds for float32 on {dist.get_world_size()} ranks, PyTorch {torch.__version__}")
    say(f"# {'bytes':>8} {'userbuffers':>12} {peer:>12} {'ratio':>8}")
    ratios = []
    for size in arguments.sizes:
        ours, theirs = timing.elapsed(checked_calls(size), arguments.rounds, device).values()
        ratios.append(theirs / ours)
        say(f"{size:10} {ours:12.1f} {theirs:12.1f} {ratios[-1]:8.2f}")
    say(f"# Geometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")
    if device.type == "cuda":
        say("# Microseconds of the calling thread for 16 KiB")
        message = torch.zeros(4096, device=device)
        for form, call in {"blocking": all_reduce, "async_op": start_and_wait}.items():
            works = [functools.partial(call, group, message) for group in groups.values()]
            ours, theirs = (timing.host_time(work, arguments.rounds, device) for work in works)
            say(f"{form:>10} {ours:12.1f} {theirs:12.1f} {theirs / ours:8.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
