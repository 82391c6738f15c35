"""The registry of our own decompositions.

A rule may leave its results in float32 and in any memory order: each is converted once, to what the op would return.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusecut.dialects.dtypes import math_type

F = TypeVar("F", bound=Callable[..., Any])
# By name, since some ops exist only in some versions of PyTorch, or once some module has been imported.
RULES: dict[str, Callable[..., Any]] = {}


def rule(names: str) -> Callable[[F], F]:
    """Registers a function for the named overloads."""

    def register(function: F) -> F:
        RULES.update((name if name.count(".") > 1 else f"aten.{name}", function) for name in names.split())
        return function

    return register


def widened(x: Tensor) -> Tensor:
    return x.to(math_type(x.dtype))


def positions(x: Tensor, dim: int) -> Tensor:
    """The index along `dim`, shaped to broadcast against `x`."""
    return torch.arange(x.shape[dim], device=x.device).view([-1] + [1] * (x.dim() - 1 - dim % x.dim()))


def moments(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, with `dims` kept. They take two passes, which stay exact far from zero.

    The second pass also measures the rounding error of the first. Without that, constant data would be a unit in the
    last place off its mean, which a norm magnifies.
    """
    rough = x.mean(dims, keepdim=True)
    centered = x - rough
    error, square = centered.mean(dims, keepdim=True), (centered * centered).mean(dims, keepdim=True)
    error = error.where(square < math.inf, 0)
    return rough + error, (square - error * error).clamp_min(0)
