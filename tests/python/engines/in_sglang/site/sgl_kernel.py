"""Stands for SGLang's compiled kernels for CPUs, of which there is no wheel.

SGLang imports some of them by name even where it then computes in plain PyTorch. A call raises.
"""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*arguments, **keywords):
        raise NotImplementedError(f"the tests have no sgl_kernel.{name}")

    return kernel
