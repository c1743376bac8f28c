"""The handle for registered tensors, and the checks that come before a registration."""

import weakref
from collections.abc import Sequence

import torch

from userbuffers import _native
from userbuffers._error import Error, ErrorCode


def _end(native: _native.Registration, storages: list[torch.UntypedStorage]) -> None:
    native.close()
    storages.clear()  # Only now may PyTorch free them.


class Registration:
    """Keeps memory registered, so that peers can read a large call's input where it lies.

    `manager.register_memory` and `manager.register_graph_inputs` make it. It ends with `close`, at
    the end of a `with` block, or when it is collected. Until then it keeps the storages of its
    tensors alive. It may outlive its manager.
    """

    __module__ = "userbuffers"

    def __init__(self, native: _native.Registration, storages: list[torch.UntypedStorage]) -> None:
        self._native = native
        # It also runs at the interpreter's exit, while CUDA still works.
        self._end = weakref.finalize(self, _end, native, storages)

    @property
    def mapped_bytes(self) -> int:
        """The size of the allocations that every peer has mapped for it, or 0 once it is closed."""
        return self._native.mapped_bytes()

    def close(self) -> None:
        """Ends it, unless it has ended. Local. Queued calls and graphs stay valid."""
        self._end()

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = f"{self.mapped_bytes} bytes mapped" if self._end.alive else "closed"
        return f"<Registration, {state}>"


def check_no_capture(device: torch.device) -> None:
    if device.type != "cuda":
        return
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise Error(
                "memory cannot be registered during a graph capture; call register_graph_inputs "
                "after it",
                ErrorCode.INVALID_STATE,
            )


def storages_of(tensors: Sequence[object], device: torch.device) -> list[torch.UntypedStorage]:
    """Raises unless each is a tensor with memory on `device`."""
    return [_storage_of(f"tensors[{index}]", one, device) for index, one in enumerate(tensors)]


def _storage_of(name: str, tensor: object, device: torch.device) -> torch.UntypedStorage:
    def refuse(complaint: str) -> Error:
        return Error(f"{name} {complaint}", ErrorCode.INVALID_ARGUMENT)

    if not isinstance(tensor, torch.Tensor):
        raise refuse(f"has the type {type(tensor).__name__}, but must be a tensor")
    if tensor.device != device:
        raise refuse(f"is on {tensor.device}, but the manager is on {device}")
    if tensor.layout != torch.strided:
        raise refuse(f"has the layout {tensor.layout}, but must be strided")
    try:
        storage = tensor.untyped_storage()
        # A fake tensor names a real device, and has a meta storage.
        has_memory = storage.device == device and storage.data_ptr() != 0
    except RuntimeError as error:
        raise refuse(f"has no storage of its own: {error}") from error
    if not has_memory and (tensor.numel() > 0 or storage.nbytes() > 0):
        raise refuse("has no memory in its storage; is it a fake tensor, or was it freed?")
    return storage
