"""Makes the carriers sleep with vLLM's worker.

The communicators' hooks are not enough: vLLM 0.26 has none, and vLLM 0.36 calls them in sleep mode
only under `enable_nccl_comm_suspend`.
"""

import functools
from typing import Any

from userbuffers_plugin._carrier import resume_all, suspend_all
from userbuffers_plugin._patching import wrap
from userbuffers_plugin._vllm import _hooks


@functools.cache
def follow_sleep_mode() -> None:
    wrap(_hooks.SLEEP, _sleep)
    wrap(_hooks.WAKE_UP, _wake_up)


def _sleep(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    result = original(*arguments, **keywords)
    suspend_all()
    return result


def _wake_up(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Whatever the tags, since a worker may communicate as soon as any part of it is awake."""
    resume_all()
    return original(*arguments, **keywords)
