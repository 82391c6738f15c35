"""`_foreach_*` ops, one tensor at a time. Bundling joins the small kernels that result."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusecut.frontend.decompositions.rules import rule

aten = torch.ops.aten


def _each(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    count = len(next(arg for arg in args if isinstance(arg, list)))
    return [function(*(arg[i] if isinstance(arg, list) else arg for arg in args), **kwargs) for i in range(count)]


def _with_value(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, first, second, value: function(x, first, second, value=value)


_BINARY = "Scalar List ScalarList Tensor"
_UNARY = """
    abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p log2 neg reciprocal round
    rsqrt sigmoid sign sin sinh sqrt tan tanh trunc
"""
_FUNCTIONS: dict[str, tuple[Callable[..., Tensor], str]] = {
    **{name: (getattr(torch, name), "default") for name in _UNARY.split()},
    **{name: (getattr(torch, name), _BINARY) for name in ("add", "sub", "mul", "div", "clamp_min", "clamp_max")},
    "maximum": (torch.clamp_min, _BINARY),
    "minimum": (torch.clamp_max, _BINARY),
    "pow": (torch.pow, "Scalar List ScalarList ScalarAndTensor"),
    "lerp": (torch.lerp, "Scalar List ScalarList"),
    "addcmul": (_with_value(torch.addcmul), "Scalar ScalarList"),
    "addcdiv": (_with_value(torch.addcdiv), "Scalar ScalarList"),
    "copy": (aten.copy.default, "default"),
    "zero": (torch.zeros_like, "default"),
    "max": (torch.max, "default"),
    "norm": (lambda x, order, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype), "Scalar"),
}
for _name, (_function, _overloads) in _FUNCTIONS.items():
    rule(" ".join(f"_foreach_{_name}.{overload}" for overload in _overloads.split()))(partial(_each, _function))
