"""Decompositions of the ops that `fusecut.compile` leaves to PyTorch's libraries.

They end in kernels of our own, matmuls, and convolutions with no padding, bias or transposition.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusecut.dialects.facts import MAX_CAT_PIECES
from fusecut.dialects.ir.graph import overloads
from fusecut.frontend.decompositions import random
from fusecut.frontend.decompositions.rules import widened

aten = torch.ops.aten
RULES: dict[Any, Callable[..., Any]] = {}


def _rule(names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        RULES.update(dict.fromkeys(overloads(names), function))
        return function

    return register


def _each(values: Sequence[int], count: int) -> list[int]:
    return list(values) * (count // len(values))


def _padded(x: Tensor, margins: Sequence[tuple[int, int]]) -> Tensor:
    """Pads the last dimensions. A negative margin crops."""
    amounts = [amount for margin in reversed(margins) for amount in margin]
    return x if all(isinstance(n, int) and n == 0 for n in amounts) else torch.constant_pad_nd(x, amounts)


@_rule("addmm.default")
def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return NotImplemented if (beta, alpha) == (1, 1) else _scaled_sum(bias, left, right, beta=beta, alpha=alpha)


@_rule("baddbmm.default addmv.default")
def _scaled_sum(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    scaled = (widened(left) @ widened(right)) * alpha
    return (scaled if beta == 0 else scaled + widened(bias) * beta).to(left.dtype)


@_rule("mv.default dot.default")
def _times_vector(left: Tensor, vector: Tensor) -> Tensor:
    return (widened(left) * widened(vector)).sum(-1).to(left.dtype)


@_rule("native_dropout.default")
def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    """Never in eager's way, which needs PyTorch's generator."""
    results = random.dropout(x, p, train)
    return results if results is NotImplemented else (results[0].to(x.dtype), results[1])


@_rule("cat.default")
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    if len(tensors) <= MAX_CAT_PIECES:
        return NotImplemented
    runs = [tensors[first : first + MAX_CAT_PIECES] for first in range(0, len(tensors), MAX_CAT_PIECES)]
    return torch.cat([torch.cat(run, dim) for run in runs], dim)


@_rule("stack.default")
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@_rule("cumsum.default")
def _cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """One reduction for each element: quadratic work, but no memory, and any length."""
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    if x.dim() == 0:
        return x.clone()
    position = torch.arange(x.shape[dim], device=x.device)
    terms = x.movedim(dim, -1).unsqueeze(-2).where(position <= position[:, None], 0)
    return terms.sum(-1, dtype=x.dtype).movedim(-1, dim).contiguous()


def _spread(x: Tensor, strides: Sequence[int]) -> Tensor:
    """Puts `stride - 1` zeros after each element of each spatial dimension."""
    for dim, stride in enumerate(strides, 2):
        if stride > 1:
            x = _padded(x.unsqueeze(dim + 1), [(0, stride - 1), *[(0, 0)] * (x.dim() - dim - 1)]).flatten(dim, dim + 1)
    return x


@_rule("convolution.default")
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    rank, (transposed, _, groups) = x.dim() - 2, settings[3:]
    stride, padding, dilation, extra = (_each(settings[number], rank) for number in (0, 1, 2, 4))
    if rank > 1 and bias is None and not transposed and not any(padding) and not any(extra):
        return NotImplemented
    margins = [(amount, amount) for amount in padding]
    if transposed:
        spans = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:])]
        margins = [(n - p, n - p + e - s + 1) for n, p, e, s in zip(spans, padding, extra, stride)]
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, 2 + rank)))
        x, stride = _spread(x, stride), [1] * rank
    dtype, x = x.dtype, _padded(x, margins)
    if bias is not None:  # the sum with the bias is rounded once
        x, weight = widened(x), widened(weight)
    if rank == 1:
        x, weight, stride, dilation = x.unsqueeze(2), weight.unsqueeze(2), [1, *stride], [1, *dilation]
    zeros = [0] * len(stride)
    result = aten.convolution(x, weight, None, stride, zeros, dilation, False, zeros, groups)
    result = result.squeeze(2) if rank == 1 else result
    return result if bias is None else (result + bias.view(-1, *[1] * rank)).to(dtype)


@_rule("convolution_backward.default")
def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, _: Any, *settings: Any) -> tuple[Tensor | None, ...]:
    rank, (transposed, _, groups, wanted) = x.dim() - 2, settings[3:]
    stride, padding, dilation = (_each(setting, rank) for setting in settings[:3])
    spans = [step * (size - 1) + 1 for step, size in zip(dilation, weight.shape[2:])]
    wide, narrow = (grad, x) if transposed else (x, grad)
    d_x = d_weight = d_bias = None
    if wanted[0] and transposed:
        d_x = aten.convolution(grad, weight, None, stride, padding, dilation, False, [0] * rank, groups)
        d_x = d_x[(..., *map(slice, x.shape[2:]))].contiguous()
    elif wanted[0]:
        sizes = zip(x.shape[2:], grad.shape[2:], stride, padding, spans)
        unread = [size + 2 * margin - (count - 1) * step - span for size, count, step, margin, span in sizes]
        d_x = _convolution(grad, weight, None, stride, padding, dilation, True, unread, groups)
    if wanted[1]:
        # A matmul with the unfolded windows. As a convolution, its kernel would be as large as the image.
        windows = _padded(wide, [(amount, amount) for amount in padding])
        for dim, (span, step, gap) in enumerate(zip(spans, stride, dilation), 2):
            windows = windows.unfold(dim, span, step).narrow(dim, 0, narrow.shape[dim])[..., ::gap]
        order = [1, *range(2 + rank, 2 + 2 * rank), 0, *range(2, 2 + rank)]
        columns = windows.permute(order).reshape(groups, math.prod(weight.shape[1:]), -1)
        rows = narrow.transpose(0, 1).reshape(groups, weight.shape[0] // groups, -1)
        d_weight = torch.bmm(rows, columns.transpose(1, 2)).view(weight.shape)
    if wanted[2]:
        d_bias = grad.sum([0, *range(2, 2 + rank)])
    return d_x, d_weight, d_bias


class _Windows(NamedTuple):
    """Along one axis: for each result and each place in its window, a safe position and whether it is the real one."""

    positions: Tensor
    is_inside: Tensor
    # For each result: the places that count towards a mean.
    counts: Tensor


def _sliding(x: Tensor, *settings: Any, with_padding: bool = False) -> list[_Windows]:
    kernel, stride, padding, dilation, ceil_mode = settings
    axes = []
    pairs = (_each(setting, 2) for setting in (kernel, stride or kernel, padding, dilation))
    for size, places, step, margin, gap in zip(x.shape[-2:], *pairs):
        count = (size + 2 * margin - gap * (places - 1) - 1 + (step - 1) * ceil_mode) // step + 1
        if ceil_mode:  # no window starts in the padding at the end
            count = torch.sym_min(count, (size + margin - 1) // step + 1)
        starts = torch.arange(count, device=x.device) * step - margin
        positions = starts[:, None] + torch.arange(places, device=x.device) * gap
        is_inside = (positions >= 0) & (positions < size)
        counts = (positions < size + margin if with_padding else is_inside).sum(1)
        axes.append(_Windows(positions.where(is_inside, 0), is_inside, counts))
    return axes


def _adaptive(x: Tensor, wanted: Sequence[int]) -> list[_Windows]:
    axes = []
    for size, count in zip(x.shape[-2:], wanted):
        number = torch.arange(count, device=x.device)
        starts, stops = number * size // count, ((number + 1) * size + count - 1) // count
        positions = starts[:, None] + torch.arange(size // count + 2, device=x.device)
        is_inside = positions < stops[:, None]
        axes.append(_Windows(positions.where(is_inside, 0), is_inside, stops - starts))
    return axes


def _places(x: Tensor, rows: _Windows, columns: _Windows) -> tuple[Tensor, Tensor]:
    """Positions in the flattened image, and which are real, as [rows, columns, window rows, window columns]."""
    positions = rows.positions[:, None, :, None] * x.shape[-1] + columns.positions[None, :, None, :]
    return positions, rows.is_inside[:, None, :, None] & columns.is_inside[None, :, None, :]


def _summed_into(x: Tensor, positions: Tensor, values: Tensor) -> Tensor:
    zeros = values.new_zeros([*x.shape[:-2], x.shape[-2] * x.shape[-1]])
    return zeros.scatter_add(-1, positions.expand(values.shape), values).view(x.shape).to(x.dtype)


@_rule("max_pool2d_with_indices.default")
def _max_pool(
    x: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil_mode: bool = False
) -> tuple[Tensor, Tensor]:
    positions, is_inside = _places(x, *_sliding(x, kernel, stride, padding, dilation, ceil_mode))
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    values = x.flatten(-2)[..., positions].where(is_inside, lowest)
    peak = values.amax((-2, -1))
    # As in eager: the first of equal values, but the last NaN.
    is_peak = is_inside & (values == peak[..., None, None])
    first = positions.where(is_peak, torch.iinfo(torch.int64).max).amin((-2, -1))
    return peak, first.where(peak == peak, positions.where(values != values, 0).amax((-2, -1)))


@_rule("max_pool2d_with_indices_backward.default")
def _max_pool_backward(grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    return _summed_into(x, settings[-1].flatten(-2), widened(grad).flatten(-2))


def _mean(x: Tensor, axes: list[_Windows], divisor: int | None = None) -> Tensor:
    positions, is_inside = _places(x, *axes)
    total = widened(x).flatten(-2)[..., positions].where(is_inside, 0).sum((-2, -1))
    return (total / (divisor or axes[0].counts[:, None] * axes[1].counts)).to(x.dtype)


def _mean_backward(grad: Tensor, x: Tensor, axes: list[_Windows], divisor: int | None = None) -> Tensor:
    positions, is_inside = _places(x, *axes)
    shares = widened(grad) / (divisor or axes[0].counts[:, None] * axes[1].counts)
    return _summed_into(x, positions.flatten(), shares[..., None, None].where(is_inside, 0).flatten(-4))


@_rule("avg_pool2d.default")
def _average_pool(
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    with_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    return _mean(x, _sliding(x, kernel, stride, padding, [1], ceil_mode, with_padding=with_padding), divisor)


@_rule("avg_pool2d_backward.default")
def _average_pool_backward(grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    kernel, stride, padding, ceil_mode, with_padding, divisor = settings
    axes = _sliding(x, kernel, stride, padding, [1], ceil_mode, with_padding=with_padding)
    return _mean_backward(grad, x, axes, divisor)


@_rule("_adaptive_avg_pool2d.default")
def _adaptive_pool(x: Tensor, sizes: Sequence[int]) -> Tensor:
    return _mean(x, _adaptive(x, sizes))


@_rule("_adaptive_avg_pool2d_backward.default")
def _adaptive_pool_backward(grad: Tensor, x: Tensor) -> Tensor:
    return _mean_backward(grad, x, _adaptive(x, grad.shape[-2:]))
