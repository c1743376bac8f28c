"""Runs a small mixture-of-experts layer whose experts are split across the ranks, and checks it.

    torchrun --standalone --nproc-per-node 4 examples/moe.py

Each rank has some of the experts, and tokens of its own. `dispatch` sends every token to the ranks
that have its experts, and `combine` brings their results back and adds them. No shape depends on
the routing, so the layer compiles as one graph. It runs on GPUs if there are any.
"""

import argparse

import torch
import torch.distributed as dist
from torch import Tensor, nn

import userbuffers

EXPERTS, TOP_K, HIDDEN, WIDTH = 8, 2, 64, 128
CAPACITY = 16  # The most tokens that one rank has in a step.
ops = torch.ops.userbuffers


class Experts(nn.Module):
    """Some of the layer's experts. Each has the same weights on whichever rank it is made."""

    def __init__(self, own: slice) -> None:
        super().__init__()
        seeded = torch.Generator().manual_seed(1)
        up = torch.randn(EXPERTS, HIDDEN, WIDTH, generator=seeded) / HIDDEN**0.5
        down = torch.randn(EXPERTS, WIDTH, HIDDEN, generator=seeded) / WIDTH**0.5
        self.up, self.down = nn.Parameter(up[own].clone()), nn.Parameter(down[own].clone())
        self.ids = nn.Buffer(torch.arange(EXPERTS)[own])

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """For each row, the weighted sum of those of its experts that are here.

        For brevity it runs every expert on every row, where an engine would use a grouped GEMM. A
        row that no token landed in gives garbage, which `combine` never reads.
        """
        gates = torch.where(ids == self.ids[:, None, None], weights, 0).sum(-1, keepdim=True)
        return (gates * (nn.functional.silu(x @ self.up) @ self.down)).sum(0)


class Layer(nn.Module):
    """With no group, this rank has all experts."""

    def __init__(self, group: userbuffers.Group | None) -> None:
        super().__init__()
        seeded = torch.Generator().manual_seed(0)
        self.router = nn.Parameter(torch.randn(HIDDEN, EXPERTS, generator=seeded))
        self.experts = Experts(slice(None) if group is None else group.owned_rows(EXPERTS))
        self.group = group

    def forward(self, x: Tensor) -> Tensor:
        scores, ids = (x @ self.router).topk(TOP_K)
        weights = scores.softmax(-1)
        if self.group is None:
            return self.experts.forward(x, ids, weights)
        name, ranks = self.group.name, self.group.world_size
        (rows, row_weights), row_ids, routing = ops.dispatch(
            [x, weights], ids, EXPERTS, CAPACITY, ranks, group_name=name
        )
        partial = self.experts(rows, row_ids, row_weights)
        output: Tensor = ops.combine(partial, routing, ids, EXPERTS, group_name=name)
        return output


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--compile", action="store_true", help="run the layer under torch.compile")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    manager = userbuffers.initialize(device="local-rank")
    if manager.device.type == "cuda":
        torch.cuda.set_device(manager.device)
    whole, split = Layer(None).to(manager.device), Layer(manager).to(manager.device)
    if arguments.compile:
        split.compile(fullgraph=True, dynamic=True)

    torch.manual_seed(manager.rank)
    for step in range(4):
        tokens = 5 * (step + manager.rank) % (CAPACITY + 1)  # Rank 0 starts with none.
        x = torch.randn(tokens, HIDDEN).to(manager.device)
        output = split(x)
        manager.synchronize()  # It raises if a call failed, before the output is used.
        torch.testing.assert_close(output, whole(x))

    ops.barrier()
    manager.synchronize()
    if manager.rank == 0:
        print(f"{EXPERTS} experts over {manager.world_size} ranks agree with the unsplit layer")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
