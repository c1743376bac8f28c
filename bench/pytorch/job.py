"""What both benchmarks do to start and to end."""

import argparse

import contenders
import timing
import torch
import torch.distributed as dist

import userbuffers

GPU_PEERS = {"nccl-window": contenders.nccl_window, "symm": contenders.symmetric_memory}


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--peers", nargs="*", default=list(GPU_PEERS), choices=list(GPU_PEERS))
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])


def start(device: str) -> userbuffers.UserBuffersManager:
    on_gpu = device == "cuda"
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    manager = userbuffers.initialize(device="local-rank" if on_gpu else "cpu", timeout=60)
    if on_gpu:
        torch.cuda.set_device(manager.device)
        say(f"# {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    return manager


def enter_field(peers: list[str], count: int, device: torch.device) -> list[contenders.Contender]:
    """The first is the reference."""
    field = contenders.plain(count, device) + contenders.ours(count, device)
    for peer in peers if device.type == "cuda" else []:
        try:
            field += GPU_PEERS[peer](count, device)
        except RuntimeError as error:
            say(f"# {peer} is left out: {str(error).splitlines()[0]}")
    return field


def end(manager: userbuffers.UserBuffersManager) -> None:
    manager.synchronize()
    timing.meet(manager.device)
    dist.destroy_process_group()
