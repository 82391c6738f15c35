"""Ops that only move or convert elements, and the primitives that PyTorch's decompositions end in."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusecut.dialects.dtypes import HALVES
from fusecut.frontend.decompositions import masks
from fusecut.frontend.decompositions.rules import positions, rule, widened
from fusecut.frontend.graphs.dynamo_graph import hint

aten = torch.ops.aten
# Converting this many elements takes no longer than the launch that a fused scatter saves.
_SMALL_DESTINATION = 1 << 14
# Atomics on a table this small queue up: a sum for each of its rows is faster.
_SMALL_TABLE_ROWS, _SMALL_TABLE_ELEMENTS = 64, 4096
# A table with this many rows for each one that is looked up gets no float32 gradient to scatter into.
_SPARSE = 4


def _padded(x: Tensor, dim: int, before: int, size: int) -> Tensor:
    return torch.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - dim) + [before, size - before - x.shape[dim]])


@rule("slice_backward.default")
def slice_backward(grad: Tensor, sizes: list[int], dim: int, start: int, end: int, step: int) -> Tensor:
    dim %= len(sizes)
    if step != 1:  # zeros follow each element, and the last of them may be cut off again
        grad = _padded(grad.unsqueeze(dim + 1), dim + 1, 0, step).flatten(dim, dim + 1)
    start = max(start + sizes[dim], 0) if start < 0 else start
    return _padded(grad, dim, start, sizes[dim])


@rule("select_backward.default")
def select_backward(grad: Tensor, sizes: list[int], dim: int, index: int) -> Tensor:
    dim %= len(sizes)
    return _padded(grad.unsqueeze(dim), dim, index + sizes[dim] if index < 0 else index, sizes[dim])


@rule("stack.default")
def stack(tensors: list[Tensor], dim: int) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@rule("roll.default")
def roll(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    rolled = x if dims else x.reshape(-1)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        size = rolled.shape[dim]
        rolled = rolled.index_select(dim, (torch.arange(size, device=x.device) - shift) % size)
    return rolled.view(x.shape)


@rule("embedding_dense_backward.default")
def embedding_backward(grad: Tensor, rows: Tensor, count: int, padding: int, by_frequency: bool) -> Any:
    if by_frequency:
        return NotImplemented
    grad = widened(grad)
    grad = grad if padding < 0 else grad.masked_fill((rows == padding).unsqueeze(-1), 0)
    size = count * grad.shape[-1]
    if grad.is_cuda and isinstance(size, int) and size <= _SMALL_TABLE_ELEMENTS and count <= _SMALL_TABLE_ROWS:
        spread = torch.where(rows[..., None, None] == positions(grad.new_empty(count, 1), 0), grad.unsqueeze(-2), 0)
        return spread.sum(list(range(rows.dim()))) if rows.dim() else spread
    if rows.dim() and _SPARSE * hint(rows.numel()) <= hint(count):
        return _summed_by_slot(grad.flatten(0, -2), rows.flatten().long(), count)
    return grad.new_zeros([count, grad.shape[-1]]).index_put([rows], grad, accumulate=True)


def _summed_by_slot(grad: Tensor, rows: Tensor, count: int) -> Tensor:
    """Sums in a table as small as the batch, where the uses of a row share the slot of the first.

    The whole gradient is then a gather, which fuses with its cast and with the gradient of a tied output layer.
    """
    uses = rows.shape[0]
    slots = rows.new_full([count], uses).scatter_reduce(0, rows, positions(rows, 0), "amin")
    sums = grad.new_zeros(grad.shape).index_put([slots[rows]], grad, accumulate=True)
    return sums.index_select(0, slots.clamp_max(uses - 1)).where((slots < uses).unsqueeze(-1), 0)


def _is_worth_widening(x: Tensor, source: Tensor) -> bool:
    """Kernels accumulate only in float32, and a float32 copy of the destination must cost little beside the scatter."""
    is_small = any(statically_known_true(x.numel() <= most) for most in (_SMALL_DESTINATION, source.numel()))
    return x.dtype in HALVES and source.dtype == x.dtype and is_small


@rule("scatter_add.default")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    return widened(x).scatter_add(dim, index, widened(source)) if _is_worth_widening(x, source) else NotImplemented


@rule("index_add.default")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any) -> Any:
    if not _is_worth_widening(x, source):
        return NotImplemented
    return widened(x).index_add(dim, index, widened(source), alpha=alpha)


@rule("index_put.default")
def index_put(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Any:
    if (selected := masks.put_number(x, indices, values, accumulate)) is not NotImplemented:
        return selected
    if not accumulate or not _is_worth_widening(x, values):
        return NotImplemented
    return aten.index_put(widened(x), indices, widened(values), True)


@rule("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    is_tensor = isinstance(value, Tensor)
    if x.dim() == 0 or index.dim() > 1 or index.dtype != torch.int64 or (is_tensor and value.dtype != x.dtype):
        return NotImplemented
    return aten.index_put(
        x, [None] * (dim % x.dim()) + [index.reshape(-1)], value if is_tensor else x.new_full((), value)
    )


@rule("scatter_reduce.two")
def scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool) -> Any:
    if _is_worth_widening(x, source):
        x, source = widened(x), widened(source)
    elif include_self and reduce != "mean":
        return NotImplemented
    start = x if include_self else x.scatter(dim, index, _neutral(reduce, x.dtype))
    folded = start.scatter_reduce(dim, index, source, "sum" if reduce == "mean" else reduce)
    if reduce != "mean":
        return folded
    counts = torch.full_like(x, include_self).scatter_add(dim, index, torch.ones_like(source)).clamp_min(1)
    return folded / counts if x.is_floating_point() else folded // counts


@rule("scatter.reduce scatter.value_reduce")
def scatter_with_reduce(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Tensor:
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    return x.scatter_reduce(dim, index, source, {"add": "sum", "multiply": "prod"}[reduce])


def _neutral(reduce: str, dtype: torch.dtype) -> float:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if dtype.is_floating_point:
        return math.inf if reduce == "amin" else -math.inf
    if dtype == torch.bool:
        return reduce == "amin"
    return torch.iinfo(dtype).max if reduce == "amin" else torch.iinfo(dtype).min


@rule("prims.convert_element_type.default")
def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


@rule("prims.iota.default")
def iota(length: int, *, start: int, step: int, dtype: torch.dtype, device: torch.device, requires_grad: bool) -> Any:
    return torch.arange(start, start + length * step, step, dtype=dtype, device=device)


@rule("prims.fma.default")
def multiply_add(*operands: Any) -> Tensor:
    a, b, c = (widened(operand) if isinstance(operand, Tensor) else operand for operand in operands)
    return a * b + c


rule("prims.where.default")(torch.where)
rule("prims.rev.default")(torch.flip)
rule("prims.cat.default")(torch.cat)
rule("prims.clone.default")(lambda x, memory_format: x.clone())
_SAME_IN_TORCH = "add sub mul neg abs eq ne lt le gt ge maximum minimum exp log sqrt"
for _name in _SAME_IN_TORCH.split():
    rule(f"prims.{_name}.default")(getattr(torch, _name))


@rule("flex_lib.zeros_and_scatter.default")
def zeros_and_scatter(shape: list[int], indices: list[Tensor], values: Tensor) -> Tensor:
    """The gradient of a table that `flex_attention`'s score function reads."""
    return aten.index_put((wide := widened(values)).new_zeros(shape), indices, wide, accumulate=True)
