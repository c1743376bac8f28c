"""Registered buffers and fast collectives for multi-GPU inference with PyTorch.

Importing this registers the operators in `torch.ops.userbuffers`, and the torch.distributed backend
"userbuffers".
"""

# The native module needs PyTorch's libraries to be loaded.
import torch as _torch  # noqa: F401

from userbuffers import (
    _autograd,
    _c10d,
    _dispatch,
    _fake,
    _front,
    _inductor,
    _native,
    _ordering,
    _requests,
)
from userbuffers._c10d import group_of
from userbuffers._error import Error, ErrorCode
from userbuffers._group import Group
from userbuffers._manager import Descriptor, Usage, UserBuffersManager
from userbuffers._names import finalize, get_group, is_initialized
from userbuffers._pools import GraphPool
from userbuffers._readers import GdsStreamReader, ReadPath, ReadReport, StreamReader
from userbuffers._registration import Registration
from userbuffers._registry import get_instance, initialize, initialize_newcomer
from userbuffers._requests import Request

_front.install()
_dispatch.register()
_fake.register()
_autograd.register()
_ordering.register()
_inductor.register()
_requests.register()
_c10d.register()

__version__: str = _native.version
__all__ = [
    "Descriptor",
    "Error",
    "ErrorCode",
    "GdsStreamReader",
    "GraphPool",
    "Group",
    "ReadPath",
    "ReadReport",
    "Registration",
    "Request",
    "StreamReader",
    "Usage",
    "UserBuffersManager",
    "finalize",
    "get_group",
    "get_instance",
    "group_of",
    "initialize",
    "initialize_newcomer",
    "is_initialized",
]
