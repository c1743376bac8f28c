"""The entry points of the tests' platform. vLLM loads them before it can import a platform."""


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
