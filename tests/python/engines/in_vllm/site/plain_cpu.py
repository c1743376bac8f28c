"""The entry points of the tests' platform. vLLM loads them before it can import a platform."""

import os


def platform():
    return "plain_cpu_platform.PlainCpuPlatform"


def install_kernels():
    import plain_cpu_kernels
    from vllm import _custom_ops
    from vllm.platforms import current_platform

    current_platform.import_kernels()
    try:
        from vllm import _cpu_ops as operators
    except ImportError:
        operators = _custom_ops
    operators.cpu_attention_with_kv_cache = plain_cpu_kernels.attend
    if os.environ.get("TEST_PLAIN_EXPERTS") == "1":
        from plain_cpu_experts import in_place_of_vllms
        from vllm.model_executor.layers.fused_moe.oracle import unquantized

        unquantized.backend_to_kernel_cls = in_place_of_vllms
