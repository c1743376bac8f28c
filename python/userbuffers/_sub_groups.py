"""The checks that come before a sub-group is made."""

import contextlib
import datetime
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from userbuffers import _names, _native
from userbuffers._error import Error, ErrorCode
from userbuffers._refusals import counting_refusals
from userbuffers._waiting import spell_duration

if TYPE_CHECKING:
    from userbuffers._group import Group

_NOTE_BYTES = 256


def as_int32(name: str, value: Any) -> int:
    if hasattr(value, "__index__") and -(2**31) <= operator.index(value) < 2**31:
        return operator.index(value)
    raise Error(f"{name} is {value!r}, but must be an int of 32 bits", ErrorCode.INVALID_ARGUMENT)


def prepare_sub_group(
    name: str | None,
    timeout: float | datetime.timedelta | str | None,
    algorithm: str | None,
    max_blocks: int | None,
) -> dict[str, str]:
    """Checks the name of a new sub-group, and spells its options for the native code."""
    if name is None:
        raise Error("name is None, but a sub-group needs one", ErrorCode.INVALID_ARGUMENT)
    _names.check_is_free(name)
    given = {"timeout": spell_duration(timeout), "algorithm": algorithm, "max_blocks": max_blocks}
    options = {option: str(value) for option, value in given.items() if value is not None}
    _native.check_options(options)
    return options


@contextlib.contextmanager
def refusing_together(group: "Group") -> Iterator[None]:
    """Around this rank's checks for a split. If they fail on one rank, every rank raises."""
    note = b""  # An error's code, and then its text.
    try:
        yield
    except Error as error:
        if group.manager._is_alone:
            raise
        note = bytes([error.code]) + str(error).encode(errors="replace")
    if group.manager._is_alone:  # A newcomer's gather would give notes that mean nothing.
        return
    for rank, note_of_rank in enumerate(_gather(group, note)):
        if note_of_rank:
            world_rank, text = group.world_ranks[rank], note_of_rank[1:].decode(errors="replace")
            raise Error(
                f"world rank {world_rank} refused the split: {text}",
                note_of_rank[0],
                world_rank,
                rank,
            )


def _gather(group: "Group", note: bytes) -> list[bytes]:
    padded = list(note[:_NOTE_BYTES].ljust(_NOTE_BYTES, b"\0"))
    try:
        with counting_refusals(group.name):
            mine = torch.tensor([padded], dtype=torch.uint8, device=group.device)
            notes = torch.ops.userbuffers.all_gather(mine, group.world_size, group_name=group.name)
    except RuntimeError as error:
        group.check()  # Its error has the code and the rank.
        if group.manager.is_asleep:
            raise Error(str(error), ErrorCode.INVALID_STATE) from None
        raise
    group.synchronize()
    return [bytes(row).rstrip(b"\0") for row in notes.tolist()]
