"""What the backend raises."""

from typing import NoReturn

import torch.distributed as dist

from userbuffers import _native
from userbuffers._error import Error, ErrorCode
from userbuffers._group import Group
from userbuffers._refusals import count_refusal


class BackendError(Error, dist.DistBackendError):
    """Programs catch it under either name."""


def refuse(complaint: str, code: ErrorCode = ErrorCode.INVALID_ARGUMENT) -> NoReturn:
    raise BackendError(complaint, code)


def as_backend_error(error: Error) -> BackendError:
    return BackendError(str(error), error.code, error.rank, error.group_rank)


def check(group: Group) -> None:
    try:
        group.check()
    except Error as error:
        raise as_backend_error(error) from None


def tell_peers_of_refusal(group: Group, error: BaseException) -> None:
    """Without this, the rank's next call would pair up with the one that it has skipped."""
    _native.begin_collective()
    count_refusal(group.name, error)


def raise_for_call(group: Group, error: BaseException) -> NoReturn:
    """A collective has raised `error`. An operator's error lacks the code and the rank."""
    if isinstance(error, Exception):
        check(group)
    tell_peers_of_refusal(group, error)
    if type(error) is RuntimeError:
        raise BackendError(str(error), ErrorCode.INVALID_ARGUMENT) from None
    raise error
