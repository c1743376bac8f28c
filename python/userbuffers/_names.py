"""The process's groups, by the names that operators take as `group_name`."""

import os
from typing import TYPE_CHECKING

from userbuffers._error import Error, ErrorCode

if TYPE_CHECKING:
    from userbuffers._group import Group

groups: dict[str | None, "Group"] = {}


def get_group(name: str | None = None) -> "Group":
    """The manager or sub-group of that name, or the process-wide manager."""
    if name not in groups:
        raise Error(
            f"{_called(name)} does not exist; call userbuffers.initialize first",
            ErrorCode.INVALID_STATE,
        )
    return groups[name]


def is_initialized(name: str | None = None) -> bool:
    """Whether a manager or a sub-group has that name."""
    return name in groups


def finalize(name: str | None = None) -> None:
    """Ends a manager with its sub-groups, or one sub-group, if it exists. Local.

    Its tensors, graphs and queued calls stay valid.
    """
    _check_name(name)
    group = groups.pop(name, None)
    if group is None:
        return
    for other in list(groups.values()):
        if other.manager is group:
            finalize(other.name)
    group._close()


def check_is_free(name: str | None) -> None:
    """Raises unless a new group may take this name."""
    _check_name(name)
    if name in groups and groups[name]._process != os.getpid():
        finalize(name)  # It is the parent's, and a forked child has no use of it.
    if name in groups:
        raise Error(f"{_called(name)} exists already; finalize it first", ErrorCode.INVALID_STATE)


def _check_name(name: object) -> None:
    if name is not None and not (isinstance(name, str) and name):
        raise Error(f"name is {name!r}, but must be text", ErrorCode.INVALID_ARGUMENT)


def _called(name: str | None) -> str:
    if name is None:
        return "the process-wide manager"
    is_sub_group = name in groups and groups[name].manager is not groups[name]
    return f"the {'sub-group' if is_sub_group else 'manager'} {name!r}"
