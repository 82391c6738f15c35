"""Writes through a boolean mask, in forms whose sizes do not depend on it, so that the host never waits for a count."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusecut.frontend.decompositions.rules import rule


def _ranks(mask: Tensor) -> Tensor:
    """Where the mask is true, how many true elements come before. A mask that picks whole rows is counted by rows."""
    sizes, picking = mask.shape, mask.dim()
    while picking and statically_known_true(mask.stride(picking - 1) == 0):
        mask, picking = mask.select(picking - 1, 0), picking - 1
    row = math.prod(sizes[picking:])
    rows_before = mask.long().reshape(-1, 1).cumsum(0) - 1
    return (rows_before * row + torch.arange(row, device=mask.device)).view(sizes)


@rule("masked_scatter.default")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    if mask.dtype != torch.bool or source.dtype != x.dtype:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    taken = source.reshape(-1).gather(0, torch.where(mask, _ranks(mask), 0).reshape(-1))
    return torch.where(mask, taken.view(x.shape), x)


@rule("masked_scatter_backward.default")
def masked_scatter_backward(grad: Tensor, mask: Tensor, sizes: list[int]) -> Tensor:
    """What the mask leaves out goes to one element past the end."""
    mask, count = mask.expand(grad.shape), math.prod(sizes)
    return grad.new_zeros(count + 1).index_put([torch.where(mask, _ranks(mask), count)], grad)[:count].view(sizes)


def put_number(x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool) -> Any:
    """`x[:, mask] = value`, for a value without dimensions."""
    *skipped, mask = indices
    if mask is None or mask.dtype != torch.bool or any(index is not None for index in skipped):
        return NotImplemented
    covered = x.shape[len(skipped) : len(skipped) + mask.dim()]
    if value.dim() or value.dtype != x.dtype or not statically_known_true(sym_eq(mask.shape, covered)):
        return NotImplemented
    mask = mask.view(*mask.shape, *[1] * (x.dim() - len(skipped) - mask.dim()))
    return torch.where(mask, x + value if accumulate else value, x)
