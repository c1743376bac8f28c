"""Makes `Tensor.record_stream` protect heap tensors, and waits for a stream."""

import functools
from typing import Any

import torch
from torch._C import DispatchKey

from userbuffers import _native
from userbuffers._waiting import wait_until

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_CUDA = torch._C.DispatchKeySet(DispatchKey.CUDA)

_redispatch = torch.ops.aten.record_stream.default.redispatch
_library = torch.library.Library("aten", "IMPL")


def record_cuda_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    """`tensor.record_stream(stream)`, without the dispatcher's slow call back into Python."""
    _redispatch(_CUDA, tensor, stream)
    handle = stream.native_handle  # type: ignore[attr-defined]
    _native.mark_used(tensor.untyped_storage().data_ptr(), handle)


def _record_stream(keys: Any, tensor: torch.Tensor, stream: torch.Stream) -> None:
    keys = keys.remove(DispatchKey.BackendSelect)
    if keys.highestPriorityTypeId() == DispatchKey.CUDA:
        record_cuda_stream(tensor, stream)
    else:
        _redispatch(keys, tensor, stream)


@functools.cache
def extend_record_stream() -> None:
    """PyTorch's own kernel passes over memory that PyTorch did not allocate. Every call goes
    through BackendSelect on its way there, where userbuffers/torch.hpp puts the same kernel."""
    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::record_stream", "BackendSelect"):
        _library.impl("record_stream", _record_stream, "BackendSelect", with_keyset=True)


def wait_for(stream: torch.cuda.Stream) -> None:
    """Ctrl-C can end this wait, and it does not disturb a capture on another thread."""
    # In any other mode, CUDA answers a query by invalidating the captures that are in global mode.
    mode = _native.exchange_capture_mode(_RELAXED)
    try:
        wait_until(stream.record_event().query)
    finally:
        _native.exchange_capture_mode(mode)
