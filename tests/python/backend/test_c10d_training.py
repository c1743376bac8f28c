"""PyTorch's ways to train in parallel give the losses that they give on gloo, on the CPU."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss

WIDTH = 24


def block():
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH))


def step_of(model):
    def step(x, y):
        loss = mse_loss(model(x), y)
        loss.backward()
        return loss

    return step


def on_own_rows(step):
    rank, size = dist.get_rank(), dist.get_world_size()
    return lambda x, y: step(x.chunk(size)[rank], y.chunk(size)[rank])


def ddp(model, group, device):
    model = nn.parallel.DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.004)
    return model, on_own_rows(step_of(model))


def fsdp2(model, group, device):
    mesh = DeviceMesh.from_group(group, device.type)
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    return model, on_own_rows(step_of(model))


def tensor_parallelism(model, group, device):
    mesh = DeviceMesh.from_group(group, device.type)
    for module in model:
        parallelize_module(module, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model, step_of(model)


def pipelining(model, group, device):
    rank, size = dist.get_rank(), dist.get_world_size()
    stage = PipelineStage(model[rank], rank, size, device, group=group)
    schedule = Schedule1F1B(stage, 4, loss_fn=mse_loss)

    def step(x, y):
        losses = []
        schedule.step(*([x] if rank == 0 else []), target=y, losses=losses)
        loss = [torch.stack(losses).mean().item() if losses else None]
        dist.broadcast_object_list(loss, size - 1, group)
        return torch.tensor(loss[0])

    return model[rank], step


def losses_of(parallelize, group, device):
    torch.manual_seed(0)
    model = nn.Sequential(*(block() for _ in range(dist.get_world_size()))).to(device)
    x = torch.randn(48, WIDTH).to(device)
    model, step = parallelize(model, group, device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(step(x, x.flip(1)).item())
        optimizer.step()
    return losses


@pytest.mark.parametrize("parallelize", [ddp, fsdp2, tensor_parallelism, pipelining])
def test_training_gives_gloos_losses(parallelize, gloo, device):
    expected = losses_of(parallelize, gloo, torch.device("cpu"))
    assert expected[-1] < 0.95 * expected[0]
    assert losses_of(parallelize, dist.group.WORLD, device) == pytest.approx(expected, rel=1e-4)
