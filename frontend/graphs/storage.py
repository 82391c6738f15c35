"""Which tensors share memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusecut.frontend.torch_api.tensors import get_unwrapped, is_functorch_wrapped_tensor

OVERLAP = "an input that is written overlaps another input"


def storage_of(example: Any) -> Any:
    """Equal for tensors that share storage, and None for anything without one."""
    while isinstance(example, torch.Tensor) and is_functorch_wrapped_tensor(example):
        example = get_unwrapped(example)
    if isinstance(example, torch.Tensor) and example.layout == torch.strided and not example.is_nested:
        return example.untyped_storage()._cdata
    return None


def span(tensor: torch.Tensor) -> int:
    """Bytes from a tensor's first element to just past its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return (1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))) * tensor.itemsize


def overlap(starts: Sequence[int], spans: Sequence[int], writes: Sequence[bool]) -> bool:
    end_of_any = end_of_written = 0
    for start, span, is_write in sorted(zip(starts, spans, writes)):
        if span:
            if start < (end_of_any if is_write else end_of_written):
                return True
            end_of_any = max(end_of_any, start + span)
            end_of_written = max(end_of_written, start + span) if is_write else end_of_written
    return False
