"""vLLM's sleep mode and its hooks for checkpoints."""

from unittest import mock

import pytest
import torch


@pytest.fixture(params=["tensors", "stages"])
def carrier(request, vllm_world):
    from vllm.config import VllmConfig, set_current_vllm_config

    vllm_world.destroy_model_parallel()
    has_stages = request.param == "stages"
    with set_current_vllm_config(VllmConfig()):
        vllm_world.initialize_model_parallel(*((1, 2) if has_stages else (2, 1)))
    group = vllm_world.get_pp_group() if has_stages else vllm_world.get_tp_group()
    yield group.device_communicator.userbuffers_carrier
    vllm_world.destroy_model_parallel()


@pytest.fixture
def worker(monkeypatch):
    """What the methods of vLLM's worker for GPUs need as `self`, where there is no GPU."""
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda: None)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda: (0, 0))
    worker = mock.MagicMock()
    worker.vllm_config.model_config.enable_nccl_comm_suspend = False
    return worker


def assert_asleep(carrier):
    with pytest.raises(RuntimeError, match="asleep"):
        carrier.all_reduce(torch.ones(4))


def assert_awake(carrier):
    assert carrier.all_reduce(torch.ones(4)).tolist() == [2] * 4


@pytest.mark.parametrize("with_nccl", [False, True])
def test_a_carrier_sleeps_with_the_worker_and_wakes_at_the_first_tag(carrier, worker, with_nccl):
    from vllm.v1.worker.gpu_worker import Worker

    worker.vllm_config.model_config.enable_nccl_comm_suspend = with_nccl
    Worker.sleep(worker, level=1)
    assert_asleep(carrier)
    for tag in ("weights", "kv_cache"):
        Worker.wake_up(worker, tags=[tag])
        assert_awake(carrier)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("suspend_device_comms", "resume_device_comms"),
        ("checkpoint_prepare_distributed_state", "checkpoint_restore_distributed_state"),
    ],
)
def test_the_hooks_of_the_communicators_reach_the_carrier(
    carrier, worker, vllm_world, before, after
):
    getattr(vllm_world, before)()
    assert_asleep(carrier)
    getattr(vllm_world, after)()
    assert_awake(carrier)
