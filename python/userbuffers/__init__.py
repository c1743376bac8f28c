"""Registered buffers and fast collectives for multi-GPU inference with PyTorch.

Importing this registers the operators in `torch.ops.userbuffers`.
"""

# The native module needs PyTorch's libraries to be loaded.
import torch as _torch  # noqa: F401

from userbuffers import _dispatch, _fake, _native  # noqa: F401
from userbuffers._error import Error, ErrorCode
from userbuffers._manager import Descriptor, Usage, UserBuffersManager
from userbuffers._pools import GraphPool
from userbuffers._readers import GdsStreamReader, ReadPath, ReadReport, StreamReader
from userbuffers._registry import finalize, get_instance, initialize, is_initialized

__version__: str = _native.version
__all__ = [
    "Descriptor",
    "Error",
    "ErrorCode",
    "GdsStreamReader",
    "GraphPool",
    "ReadPath",
    "ReadReport",
    "StreamReader",
    "Usage",
    "UserBuffersManager",
    "finalize",
    "get_instance",
    "initialize",
    "is_initialized",
]
