"""What changes in an SGLang worker once its ranks have agreed to use the plug-in."""

import functools
from typing import Any

from userbuffers_plugin._carrier import Carrier, resume_all, suspend_all
from userbuffers_plugin._patching import find, wrap
from userbuffers_plugin._sglang import _hooks
from userbuffers_plugin._sglang._fusion import take_over_fusion
from userbuffers_plugin._sglang._group import put_in_front


def take_over(group: Any, carrier: Carrier) -> None:
    put_in_front(group, carrier)
    # This argument asks for the very bits of a trainer, whose norms round in their own way.
    group.userbuffers_fuses = _hooks.server_argument("rl_on_policy_target") is None
    _wrap_hooks()
    fusion = ", and fuses RMSNorm into them where a layer allows it"
    carrier.announce(
        "the all-reduces, all-gathers and reduce-scatters of tensor parallelism"
        + (fusion if group.userbuffers_fuses else "")
    )


@functools.cache
def _wrap_hooks() -> None:
    wrap(_hooks.REPORT_STATE, _report_state)
    wrap(_hooks.RELEASE_MEMORY, _release_memory)
    wrap(_hooks.RESUME_MEMORY, _resume_memory)
    take_over_fusion()


def _report_state(original: Any, scheduler: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Adds the counts to what `/server_info` and `Engine.get_server_info` return."""
    report = original(scheduler, *arguments, **keywords)
    carrier = getattr(find(_hooks.CURRENT_GROUPS)().tp_group, "userbuffers_carrier", None)
    if carrier is not None:
        report.internal_state["userbuffers_counts"] = carrier.counts.as_dict()
    return report


def _release_memory(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    answer = original(*arguments, **keywords)
    # SGLang 1.0 refuses in its answer while requests are running, and goes on serving them.
    if getattr(answer, "success", True) and _ranks_are_asked_together():
        suspend_all()
    return answer


def _resume_memory(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Whatever the tags, since a worker may communicate as soon as any part of it is awake."""
    resume_all()
    return original(*arguments, **keywords)


def _ranks_are_asked_together() -> bool:
    """If not, a rank that waited for its peers to suspend would keep them from ending a step."""
    return not find(_hooks.CURRENT_GROUPS)().enable_dp_attention_local_control_broadcast
