"""A vLLM platform for CPUs that needs no compiled kernel. The rest of vLLM stays as it is."""

import os

import plain_cpu_kernels
import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

# vLLM's last compiler pass looks this operator up. No graph here calls it.
torch.library.define("_C::rotary_embedding", "(Tensor positions) -> ()")


def is_like_cuda():
    """Whether to use the communicator and the compiler of vLLM's CUDA platform, on CPU tensors."""
    return os.environ.get("TEST_LIKE_CUDA") == "1"


class PlainCpuPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # On x86, vLLM demands a build of Triton that is not on PyPI.

    @classmethod
    def import_kernels(cls):
        for name, function in plain_cpu_kernels.OPERATORS.items():
            setattr(torch.ops._C, name, function)

    @classmethod
    def get_device_communicator_cls(cls):
        if is_like_cuda():
            return "vllm.distributed.device_communicators.cuda_communicator.CudaCommunicator"
        return super().get_device_communicator_cls()

    @classmethod
    def use_custom_op_collectives(cls):
        return is_like_cuda()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        compilation = vllm_config.compilation_config
        mode = compilation.mode
        if is_like_cuda():
            compilation.mode = type(mode).NONE  # Or CpuPlatform would turn vLLM's passes off.
        super().check_and_update_config(vllm_config)
        if is_like_cuda():
            compilation.mode = mode
            compilation.compile_sizes = []  # vLLM fills this in only where there are CUDA graphs.
        compilation.custom_ops[:] = ["none"]
