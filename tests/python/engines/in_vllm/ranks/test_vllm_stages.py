"""Tensors between two of vLLM's pipeline stages."""

import time

import pytest
import torch


@pytest.fixture
def stages(vllm_world, monkeypatch):
    from vllm.config import VllmConfig, set_current_vllm_config

    monkeypatch.setenv("TEST_LIKE_CUDA", "0")
    vllm_world.destroy_model_parallel()
    with set_current_vllm_config(VllmConfig()):
        vllm_world.initialize_model_parallel(1, 2)
    yield vllm_world.get_pp_group()
    vllm_world.destroy_model_parallel()


def pass_on(stages, message):
    if stages.is_first_rank:
        assert stages.isend_tensor_dict(message) == []
    else:
        received = stages.recv_tensor_dict()
        assert list(received) == list(message)
        torch.testing.assert_close(received, message, rtol=0, atol=0)


def test_tensors_of_any_size_type_and_strides_arrive_with_the_other_values(stages):
    numbers = torch.arange(3_000_000.0).reshape(1000, -1)
    pass_on(stages, {"large": numbers, "step": 7, "turned": numbers[:3, :5].t().bfloat16()})
    pass_on(stages, {"empty": numbers[:0], "one": torch.tensor(5), "mask": numbers[0] > 9})
    pass_on(stages, {"step": 8})
    counts = stages.device_communicator.userbuffers_carrier.counts
    assert counts.as_dict() == {"carried": 2, "fused": 0, "declined": {}}


@pytest.mark.parametrize("late", [0, 1])
def test_a_stage_may_wait_for_the_other_beyond_the_time_out(stages, late):
    stages.device_communicator.userbuffers_carrier.manager.set_timeout(1)
    if stages.rank_in_group == late:
        time.sleep(2)
    pass_on(stages, {"hidden_states": torch.ones(4, 8)})
