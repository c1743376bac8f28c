"""SGLang's release of memory."""

import contextlib
from unittest import mock

import pytest
import torch
from sglang.srt.managers import io_struct
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager


def release(is_idle=True):
    """Gives SGLang's object that handles both requests, over a scheduler that holds nothing."""
    updater = mock.MagicMock(scheduler=None, offload_tags=set())
    updater.is_fully_idle.return_value = is_idle
    request = io_struct.ReleaseMemoryOccupationReqInput(tags=["kv_cache", "cuda_graph"])
    with mock.patch("torch.get_device_module", return_value=torch.cpu):  # It would wait for a GPU.
        SchedulerWeightUpdaterManager.release_memory_occupation(updater, request)
    return updater


def assert_awake(group):
    assert group.all_reduce(torch.ones(4)).tolist() == [group.world_size] * 4


def test_the_carrier_sleeps_with_the_release_and_wakes_at_the_first_tag(group):
    updater = release()
    with pytest.raises(RuntimeError, match="asleep"):
        group.all_reduce(torch.ones(4))
    for tag in ("cuda_graph", "kv_cache"):
        request = io_struct.ResumeMemoryOccupationReqInput(tags=[tag])
        SchedulerWeightUpdaterManager.resume_memory_occupation(updater, request)
        assert_awake(group)


def test_the_carrier_stays_awake_where_sglang_refuses_the_release(group):
    with contextlib.suppress(AssertionError):  # That is how SGLang 0.5 refuses.
        release(is_idle=False)
    assert_awake(group)


def test_the_carrier_stays_awake_where_the_ranks_are_asked_at_different_steps(make_groups):
    group = make_groups(enable_dp_attention_local_control_broadcast=True)
    release()
    assert_awake(group)
