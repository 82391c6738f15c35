"""Copies saved values to pinned host memory and back, on a stream of their own.

Both tensors are allocated on the current stream and live until it has waited for the copy, so the allocator needs to
know nothing of the other stream, and frees when the memory model says.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from fusecut.runtime import torch_api


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Copy:
    """A copy under way. If an error abandons it, the stream still waits before either tensor's memory is used again."""

    def __init__(self, destination: Tensor, source: Tensor, device: torch.device) -> None:
        self.source, self.stream, side = source, torch.cuda.current_stream(device), _copy_stream(device)
        self.done = torch.cuda.Event()
        side.wait_stream(self.stream)
        with torch.cuda.stream(side):
            destination.copy_(source, non_blocking=True)
        self.done.record(side)

    def wait(self) -> None:
        self.stream.wait_event(self.done)

    __del__ = wait


def _start(destination: Tensor, source: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda":
        return destination.copy_(source)
    destination.fusecut_copy = _Copy(destination, source, device)
    return destination


def to_host(source: Tensor) -> Tensor:
    try:
        host = torch.empty_strided(
            source.shape, source.stride(), dtype=source.dtype, device="cpu", pin_memory=source.is_cuda
        )
    except RuntimeError as error:
        raise MemoryError(
            f"fusecut could not get {source.nbytes:,} more bytes of pinned host memory to offload to. "
            "Raise `memory_budget`, so that less is offloaded, or turn `offload` off"
        ) from error
    return _start(host, source, source.device)


def to_device(source: Tensor, device: torch.device) -> Tensor:
    return _start(torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device=device), source, device)


def arrived(destination: Tensor) -> Tensor:
    """Makes the current stream wait. So does the host, if a saved-tensor hook is about to read its memory."""
    if copy := vars(destination).pop("fusecut_copy", None):
        copy.wait()
        if not destination.is_cuda and torch_api.saved_tensor_hooks():
            copy.done.synchronize()
    return destination
