"""Every rank runs these tests under torchrun, with the groups and the compiler of real vLLM."""

import os

import pytest


@pytest.fixture(scope="session")
def vllm_world():
    os.environ.update(USERBUFFERS_PLUGIN="on", TEST_LIKE_CUDA="1")
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    parallel_state.set_custom_all_reduce(False)  # It asks for a GPU.
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    with set_current_vllm_config(VllmConfig()):
        parallel_state.init_distributed_environment(size, rank, "env://", rank, "gloo")
    yield parallel_state
    parallel_state.destroy_distributed_environment()


@pytest.fixture
def make_groups(vllm_world):
    """Makes vLLM's groups anew, and returns the tensor-parallel one."""
    from vllm.config import VllmConfig, set_current_vllm_config

    def make():
        vllm_world.destroy_model_parallel()
        with set_current_vllm_config(VllmConfig()):
            vllm_world.initialize_model_parallel(vllm_world.get_world_group().world_size)
        return vllm_world.get_tp_group()

    yield make
    vllm_world.destroy_model_parallel()


@pytest.fixture
def group(make_groups):
    return make_groups()


@pytest.fixture
def counts(group):
    return group.device_communicator.userbuffers_carrier.counts
