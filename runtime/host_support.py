"""What generated host code calls. The private allocators skip the dispatcher, which would triple their cost."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards
from torch.utils._pytree import tree_leaves

from fusecut.runtime import attention_plans, attention_seeds

aten = torch.ops.aten
# These bindings parse their arguments faster than an overload does. Those of attention avoid faults of its libraries.
_BINDINGS = {aten.mm.default: torch.mm, aten.bmm.default: torch.bmm, aten.addmm.default: torch.addmm}
_BINDINGS |= {aten.mm.dtype: torch.mm, aten.addmm_.default: Tensor.addmm_}
_BINDINGS |= {attention_plans.BACKWARD: attention_plans.backward, **attention_seeds.ENTRY_POINTS}


def entry_point(op: Any) -> Callable[..., Any]:
    return _BINDINGS.get(op) or op._op


def conform(tensor: Tensor, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, what: str) -> Tensor:
    """`tensor` in the layout that was traced. Other sizes are an error, since a kernel would leave its memory."""
    if tensor.shape != sizes:
        raise RuntimeError(f"{what} has the shape {list(tensor.shape)}, but tracing gave {list(sizes)}")
    copy = torch.empty_strided(sizes, strides, dtype=dtype, device=tensor.device)
    return fill(copy, tensor)


def is_lazy(tensor: Tensor) -> bool:
    """Whether its memory does not hold its values. Some gradients are negated views, and some zeros have no memory."""
    return tensor.is_neg() or tensor._is_zerotensor()


def fill(destination: Tensor, source: Tensor) -> Tensor:
    """`copy_` that also accepts a broadcast destination."""
    if 0 not in destination.stride():
        return destination.copy_(source)
    once = tuple(slice(1 if stride == 0 else None) for stride in destination.stride())
    destination[once].copy_(source[once])
    return destination


def tracked_view(base: Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """A view that shares the version counter of `base`, so that autograd notices a write to it if `base` is saved."""
    return base.as_strided(sizes, strides, base.storage_offset() + offset).detach()


def check_device(tensor: Tensor, device: torch.device, what: str) -> None:
    if tensor.device != device:
        raise RuntimeError(f"{what} is on {tensor.device}, but tracing gave {device}")


def without_autocast(function: Callable[[list[Any]], Any], args: list[Any]) -> Any:
    with torch._C._DisableAutocast():
        return function(args)


NAMESPACE: dict[str, Any] = {
    "math": math,
    "empty_cpu": guards._empty_strided_cpu,
    "empty_cuda": guards._empty_strided_cuda,
    "empty_strided": torch.empty_strided,
    "view": guards._reinterpret_tensor,
    "assert_layout": guards.assert_size_stride,
    "is_autocasting": torch._C._is_any_autocast_enabled,
    "enter_device": torch.cuda._exchange_device,
    "leave_device": torch.cuda._maybe_exchange_device,
    "flatten": tree_leaves,
    **{
        function.__name__: function
        for function in (conform, is_lazy, fill, tracked_view, check_device, without_autocast)
    },
}
