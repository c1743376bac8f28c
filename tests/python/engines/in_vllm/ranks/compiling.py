"""Compiles a function of the rows as vLLM compiles a model: with its tracing, passes and caches."""

import contextlib
import os
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
from vllm.compilation.decorators import support_torch_compile
from vllm.config import CompilationConfig, CompilationMode, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.layernorm import RMSNorm

HIDDEN = 4096


def noise(rows, seed, dtype=torch.float32):
    return torch.randn(rows, HIDDEN, generator=torch.Generator().manual_seed(seed)).to(dtype)


def partial_sums(rows=4, dtype=torch.float32):
    return noise(rows, dist.get_rank(), dtype)


def norm_layer(epsilon=1e-5, dtype=torch.float32, kind=RMSNorm, **options):
    layer = kind(HIDDEN, epsilon, **options).to(dtype)
    layer.weight.data = 1 + noise(1, 100, dtype)[0] / 10
    return layer


@contextlib.contextmanager
def compiled(make_body, cache=None):
    """Gives the module of `make_body()`, compiled and as it is. It takes `x` and `residual`."""

    @support_torch_compile
    class Model(torch.nn.Module):
        def __init__(self, *, vllm_config, prefix=""):
            super().__init__()
            self.body = make_body()

        def forward(self, x: torch.Tensor, residual: torch.Tensor):
            return self.body(x, residual)

    torch.compiler.reset()
    compilation = CompilationConfig(mode=CompilationMode.VLLM_COMPILE, backend="inductor")
    config = VllmConfig(compilation_config=compilation)
    with (
        tempfile.TemporaryDirectory() as fresh,
        mock.patch.dict(os.environ, VLLM_CACHE_ROOT=str(cache or fresh)),
        set_current_vllm_config(config),
        set_forward_context(None, config),
        config.kernel_config.ir_op_priority.set_priority(),
        torch.inference_mode(),
    ):
        model = Model(vllm_config=config)
        yield model, model.body
