"""Every rank runs these tests under torchrun, with the groups and layers of real SGLang."""

import os

import pytest
import torch
from sglang_parts import CONFIG, IS_OLD


@pytest.fixture(scope="session")
def publish(tmp_path_factory):
    """Gives SGLang its server arguments and joins the other ranks, as a worker first does."""
    from sglang.srt import runtime_context
    from sglang.srt.distributed import parallel_state
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    os.environ["USERBUFFERS_PLUGIN"] = "on"
    load_plugins()
    model = tmp_path_factory.mktemp("model")
    CONFIG.save_pretrained(model)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    def publish(**given):
        arguments = ServerArgs(
            model_path=str(model),
            device="cpu",
            tp_size=size,
            attention_backend="triton",  # None runs, but deterministic mode asks for this one.
            **given,
        )
        place = {} if IS_OLD else {"ranks": runtime_context.SpawnRanks(world_rank=rank, gpu_id=0)}
        runtime_context.publish(arguments, role="scheduler", **place)
        parallel_state.init_distributed_environment(size, rank, "env://", rank, "gloo")
        return arguments

    return publish


@pytest.fixture(scope="session")
def sglang_world(publish):
    from sglang.srt.distributed import parallel_state

    publish()
    parallel_state.set_custom_all_reduce(False)  # It asks for a GPU.
    yield parallel_state
    parallel_state.destroy_distributed_environment()


@pytest.fixture
def make_groups(sglang_world, publish):
    """Makes SGLang's groups anew under the given server arguments, and returns the
    tensor-parallel one."""
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.runtime_context import get_parallel

    def destroy():
        torch.distributed.barrier()
        sglang_world.destroy_model_parallel()

    def make(**given):
        destroy()
        arguments = publish(**given)
        if IS_OLD:
            sglang_world.initialize_model_parallel(
                arguments.tp_size, attention_data_parallel_size=arguments.dp_size
            )
            initialize_dp_attention(arguments, ModelConfig.from_server_args(arguments))
        else:
            sglang_world.initialize_model_parallel()
            initialize_dp_attention(arguments)
        return get_parallel().tp_group

    variables = dict(os.environ)  # Some arguments make SGLang set variables.
    with torch.no_grad():
        yield make
    destroy()
    os.environ.clear()
    os.environ.update(variables)


@pytest.fixture
def group(make_groups):
    return make_groups()


@pytest.fixture
def counts(group):
    return group.userbuffers_carrier.counts
