"""Sorts and running sums of short rows on a GPU, as reductions over all pairs of a row's elements."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusecut.dialects import target
from fusecut.frontend.decompositions.rules import positions, rule, widened

# The work grows with the square of these.
MAX_SELECTED, MAX_SORTED, MAX_SUMMED = 128, 64, 64


def _is_short(x: Tensor, dim: int, most: int) -> bool:
    is_on_a_gpu = x.is_cuda or target.for_gpu(None).cpu.has_thread_blocks
    return is_on_a_gpu and x.dim() > 0 and isinstance(x.shape[dim], int) and 1 < x.shape[dim] <= most


def _first(x: Tensor, count: Any, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    """Equal elements keep their order, and a NaN is larger than any number."""
    x = x.movedim(dim, -1)
    places = positions(x, -1).int()
    own, other = x.unsqueeze(-1), x.unsqueeze(-2)
    small, large = (own, other) if descending else (other, own)
    precedes, ties = small < large, small == large
    if x.is_floating_point():
        precedes, ties = precedes | (large.isnan() & ~small.isnan()), ties | (large.isnan() & small.isnan())
    ranks = (precedes | (ties & (places < places.unsqueeze(-1)))).int().sum(-1, dtype=torch.int32)
    found = torch.where(ranks.unsqueeze(-2) == places[:count].unsqueeze(-1), places, 0).amax(-1)
    found = found.long().clamp(0, x.shape[-1] - 1)  # this shows `follow-permutations` their range
    return x.gather(-1, found).movedim(-1, dim), found.movedim(-1, dim)


@rule("topk.default")
def topk(x: Tensor, k: Any, dim: int, largest: bool, is_sorted: bool) -> Any:
    return _first(x, k, dim, largest) if is_sorted and _is_short(x, dim, MAX_SELECTED) else NotImplemented


@rule("sort.default")
def sort(x: Tensor, dim: int, descending: bool) -> Any:
    return _first(x, x.shape[dim], dim, descending) if _is_short(x, dim, MAX_SORTED) else NotImplemented


@rule("sort.stable")
def stable_sort(x: Tensor, *, stable: bool | None, dim: int, descending: bool) -> Any:
    return sort(x, dim, descending)


@rule("cumsum.default")
def cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None) -> Any:
    if not _is_short(x, dim, MAX_SUMMED):
        return NotImplemented
    x = widened(x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))).movedim(dim, -1)
    places = positions(x, -1)
    return torch.where(places <= places.unsqueeze(-1), x.unsqueeze(-2), 0).sum(-1).movedim(-1, dim)
