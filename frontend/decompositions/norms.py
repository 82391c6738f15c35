"""Layer, RMS, batch and group normalization."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fusecut.frontend.decompositions.rules import moments, rule, widened


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * widened(weight)
    return x if bias is None else x + widened(bias)


def _split_dims(x: Tensor, shape: list[int]) -> tuple[list[int], list[int]]:
    first = x.dim() - len(shape)
    return list(range(first)), list(range(first, x.dim()))


def _sum(x: Tensor, dims: list[int]) -> Tensor:
    return x.sum(dims) if dims else x


@rule("native_layer_norm.default")
def layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    x, (_, inner) = widened(x), _split_dims(x, shape)
    mean, variance = moments(x, inner)
    rstd = (variance + eps).rsqrt()
    return _affine((x - mean) * rstd, weight, bias), mean, rstd


@rule("native_layer_norm_backward.default")
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: list[bool],
) -> Any:
    grad, rstd, (outer, inner) = widened(grad), widened(rstd), _split_dims(x, shape)
    normalized = (widened(x) - widened(mean)) * rstd
    scaled = _affine(grad, weight)
    along = (scaled * normalized).mean(inner, keepdim=True)
    return (
        (scaled - scaled.mean(inner, keepdim=True) - normalized * along) * rstd if wanted[0] else None,
        _sum(grad * normalized, outer) if wanted[1] else None,
        _sum(grad, outer) if wanted[2] else None,
    )


@rule("_fused_rms_norm.default")
def rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Any:
    x, (_, inner) = widened(x), _split_dims(x, shape)
    rstd = ((x * x).mean(inner, keepdim=True) + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return _affine(x * rstd, weight), rstd


@rule("_fused_rms_norm_backward.default")
def rms_norm_backward(
    grad: Tensor, x: Tensor, shape: list[int], rstd: Tensor, weight: Tensor | None, wanted: list[bool]
) -> Any:
    grad, (outer, inner) = widened(grad), _split_dims(x, shape)
    rstd = widened(rstd).view([*x.shape[: len(outer)], *[1] * len(inner)])
    normalized, scaled = widened(x) * rstd, _affine(grad, weight)
    return (
        (scaled - normalized * (scaled * normalized).mean(inner, keepdim=True)) * rstd if wanted[0] else None,
        _sum(grad * normalized, outer) if wanted[1] else None,
    )


def _per_channel(x: Tensor, values: Tensor | None) -> Any:
    return None if values is None else widened(values).view([-1] + [1] * (x.dim() - 2))


def _across_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


@rule("_native_batch_norm_legit_functional.default")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    x, dims = widened(x), _across_channels(x)
    count = math.prod(x.shape[dim] for dim in dims)
    if training:
        mean, variance = (each.view(-1) for each in moments(x, dims))
    else:
        mean, variance = widened(running_mean), widened(running_var)
    centered = x - _per_channel(x, mean)
    rstd = (variance + eps).rsqrt()
    out = _affine(centered * _per_channel(x, rstd), _per_channel(x, weight), _per_channel(x, bias))
    if training and running_mean is not None:
        running_mean = mean * momentum + widened(running_mean) * (1 - momentum)
        running_var = variance * count / (count - 1) * momentum + widened(running_var) * (1 - momentum)
    return out, mean, rstd, running_mean, running_var


@rule("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(x: Tensor, weight: Any, bias: Any, training: bool, *settings: float) -> Any:
    return batch_norm(x, weight, bias, None, None, training, *settings)[:3]


@rule("_native_batch_norm_legit_no_training.default")
def batch_norm_in_evaluation(x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, *settings: float) -> Any:
    return batch_norm(x, weight, bias, mean, var, False, *settings)[:3]


@rule("native_batch_norm_backward.default")
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Any,
    running_var: Any,
    mean: Any,
    rstd: Any,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> Any:
    grad, dims = widened(grad), _across_channels(x)
    if not training:
        mean, rstd = running_mean, (widened(running_var) + eps).rsqrt()
    normalized = (widened(x) - _per_channel(x, mean)) * _per_channel(x, rstd)
    grad_bias, grad_weight = grad.sum(dims), (grad * normalized).sum(dims)
    if training:
        count = math.prod(x.shape[dim] for dim in dims)
        grad = grad - _per_channel(x, grad_bias) / count - normalized * (_per_channel(x, grad_weight) / count)
    grads = grad * _affine(_per_channel(x, rstd), _per_channel(x, weight)), grad_weight, grad_bias
    return [each if is_wanted else None for each, is_wanted in zip(grads, wanted)]


def _places(x: Tensor) -> list[int]:
    return list(range(2, x.dim()))


def _for_each_channel(x: Tensor, values: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """From [samples, groups, 1] to a shape that broadcasts to x's."""
    return values.expand(sizes).reshape([*x.shape[:2], *[1] * (x.dim() - 2)])


@rule("native_group_norm.default")
def group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    """A group's moments follow from its channels'. So x needs no view, and its channels may be innermost."""
    samples, channels, _, groups, eps = rest
    x, sizes = widened(x), (samples, groups, channels // groups)
    means, variances = moments(x, _places(x)) if x.dim() > 2 else (x, torch.zeros_like(x))
    mean, between = moments(means.reshape(sizes), [2])
    rstd = (between + variances.reshape(sizes).mean(2, keepdim=True) + eps).rsqrt()
    centered = x - _for_each_channel(x, mean, sizes)
    scale = _affine(_for_each_channel(x, rstd, sizes), _per_channel(x, weight))
    return _affine(centered, scale, _per_channel(x, bias)), mean[..., 0], rstd[..., 0]


@rule("native_group_norm_backward.default")
def group_norm_backward(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    """One pass sums each sample's channels. From that follow the weights' gradients, and three factors for x's."""
    samples, channels, places, groups, wanted = rest
    grad, x, sizes = widened(grad), widened(x), (samples, groups, channels // groups)
    plain, with_x = (_sum(each, _places(x)).reshape(sizes) for each in (grad, grad * x))
    mean, rstd = (widened(each).view(samples, groups, 1) for each in (mean, rstd))
    scale, weighted = None if weight is None else weight.view(sizes[1:]), (with_x - plain * mean) * rstd
    shift, slope = (
        _affine(each, scale).sum(2, keepdim=True) * rstd / (sizes[2] * places) for each in (plain, weighted)
    )
    of_grad, of_x, constant = (
        _for_each_channel(x, each, sizes) for each in (rstd, slope * rstd, slope * rstd * mean - shift)
    )
    of_grad = _affine(of_grad, _per_channel(x, weight))
    grads = grad * of_grad - x * of_x + constant, weighted.sum(0).flatten(), plain.sum(0).flatten()
    return [each if is_wanted else None for each, is_wanted in zip(grads, wanted)]
