"""From PyTorch 2.16 on, a whole backend can be written in Python."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._C._distributed_c10d import Backend as C10dBackend
from torch._C._distributed_c10d import ErrorType, _allow_inflight_collective_as_graph_input

from userbuffers._c10d import NAME
from userbuffers._c10d.callbacks import follow_futures_through_cpp
from userbuffers._c10d.member import Member
from userbuffers._c10d.methods import Methods, Result
from userbuffers._c10d.work import JointWork


class Backend(Methods, C10dBackend):  # type: ignore[misc]
    def __init__(self, member: Member) -> None:
        C10dBackend.__init__(self, member.rank, member.size)
        self.member = member
        follow_futures_through_cpp()

    def _work_of_blocking_call(self) -> Result:
        """While graphs may take calls in flight, PyTorch registers whatever a call returns, and
        `wait_tensor` would crash on None."""
        return JointWork([]) if _allow_inflight_collective_as_graph_input() else None

    @property
    def options(self) -> Any:
        return C10dBackend.Options(NAME, self.member.timeout)

    @property
    def supports_coalescing(self) -> bool:
        """Only a GPU has to see a batch whole. Without it each message has a work, as on gloo."""
        return bool(torch.cuda.is_initialized())

    def split(self, store: Any, ranks: Sequence[int], options: Any) -> "Backend | None":
        member = self._member_of_split(store, ranks, options._timeout)
        return None if member is None else Backend(member)

    def get_error(self) -> ErrorType:
        return ErrorType.COMM_ERROR if self.member.has_failed() else ErrorType.SUCCESS
