"""Two ways to learn how large eager's own rounding error is: a run in float64, and runs on inputs that are nudged."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusecut.dialects.dtypes import HALVES
from fusecut.frontend.torch_api.tensors import tree_map
from fusecut.frontend.trial.snapshot import Snapshot

# A tensor of few elements whose terms cancel, such as a classifier's bias gradient, often does not move in one run.
NUDGES = 4
_NARROW = (torch.float32, *HALVES)
_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
# They describe the tensor's place in autograd, which its wide twin does not have.
_OWN = (Tensor.grad.__get__, Tensor.grad.__set__, Tensor.is_leaf.__get__, Tensor.requires_grad_)
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, torch.dropout)
_DROPOUT_POSITIONS = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}


class _InFloat64(TorchFunctionMode):
    """Gives every op a float64 twin of each narrower tensor. The user's own tensors are not changed."""

    def __init__(self) -> None:
        super().__init__()
        self.twins: dict[int, tuple[Tensor, Tensor]] = {}

    def widened(self, arg: Any) -> Any:
        if isinstance(arg, Tensor) and arg.dtype in _NARROW:
            if id(arg) not in self.twins:
                with torch.enable_grad():
                    self.twins[id(arg)] = arg, arg.double()
            return self.twins[id(arg)][1]
        return torch.float64 if isinstance(arg, torch.dtype) and arg in _NARROW else arg

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _OWN:
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map(self.widened, (args, kwargs or {}))
        return (Tensor.double if func in _CASTS else func)(*args, **kwargs)

    def write_back(self) -> None:
        with torch.no_grad():
            for tensor, twin in self.twins.values():
                if twin._version:
                    tensor.data.copy_(twin)


class _DrawingAlike(TorchFunctionMode):
    """Makes the common random ops give the same in every dtype: dropout is off, and the others draw in float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func in _DROPOUT_POSITIONS:
            position = _DROPOUT_POSITIONS[func]
            if position < len(args):
                return func(*args[:position], 0.0, *args[position + 1 :], **kwargs)
            return func(*args, **kwargs | {"dropout_p": 0.0})
        if func in (Tensor.bernoulli_, Tensor.uniform_, Tensor.normal_):
            return args[0].copy_(func(torch.empty_like(args[0], dtype=torch.float32), *args[1:], **kwargs))
        if func in (torch.rand, torch.randn, torch.rand_like, torch.randn_like):
            dtype = kwargs.get("dtype") or getattr(args[0] if args else None, "dtype", torch.get_default_dtype())
            return func(*args, **kwargs | {"dtype": torch.float32}).to(dtype)
        return func(*args, **kwargs)


def drawing_alike(fn: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with _DrawingAlike():
            return fn(*args, **kwargs)

    return run


def in_float64(fn: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with _InFloat64() as mode:
            results = fn(*args, **kwargs)
        mode.write_back()
        return results

    return run


def coarsest_epsilon(state: Snapshot) -> float:
    """The spacing around 1 of the coarsest floating-point type among the call's tensors and autocast's."""
    dtypes = {each.before.dtype for each in state.named() if each.before.dtype in _NARROW}
    dtypes.update(torch.get_autocast_dtype(device) for device in ("cpu", "cuda") if torch.is_autocast_enabled(device))
    return max((torch.finfo(dtype).eps for dtype in dtypes), default=torch.finfo(torch.float64).eps)


def nudge(state: Snapshot, epsilon: float, seed: int) -> None:
    """Moves each floating-point element by about one rounding. Whole numbers stay, as they may be masks or counts."""
    generator = torch.Generator().manual_seed(seed)
    for each in state.named():
        if (before := each.before).dtype in (torch.float64, *_NARROW):
            factor = 1 + epsilon * (torch.rand(before.shape, generator=generator, dtype=torch.float64) - 0.5) * 2
            with torch.inference_mode():
                each.elements.copy_(torch.where(before == before.round(), before, before * factor))
