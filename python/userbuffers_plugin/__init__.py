"""Runs an inference engine's communication on userbuffers, under USERBUFFERS_PLUGIN=on.

An engine loads every installed plug-in in each of its processes. This package therefore lies beside
`userbuffers`, whose import would load PyTorch and the native module.
"""

import os

__all__ = ["into_sglang", "into_vllm"]

_ON = ("on", "1", "true", "yes")
_OFF = ("off", "0", "false", "no", "")


def _is_on() -> bool:
    value = os.environ.get("USERBUFFERS_PLUGIN", "")
    choice = value.strip().lower()
    if choice not in _ON + _OFF:
        raise ValueError(f"USERBUFFERS_PLUGIN is {value!r}, but must be on or off")
    return choice in _ON


def into_vllm() -> None:
    """The entry point in `vllm.general_plugins`. A second call does nothing."""
    if _is_on():
        from userbuffers_plugin._vllm import install

        install()


def into_sglang() -> None:
    """The entry point in `sglang.srt.plugins`. A second call does nothing."""
    if _is_on():
        from userbuffers_plugin._sglang import install

        install()
