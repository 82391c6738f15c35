"""Depthwise convolutions, as PyTorch ops. They run as defined here if a kernel fails to compile.

Images are [samples, rows, columns, channels], and weights [rows, columns, channels] in float32. All are contiguous.
`padding` is the zeros above and to the left, and may be negative. The sizes of the other operands give the rest.
`spread` is the distance between the image's pixels, with zeros between them, as the gradient of a stride needs.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusecut.dialects.custom_ops import define

# The channels that a thread takes at once.
LANES = 4
Pair = Sequence[int]


def _windows(image: Tensor, padding: Pair, stride: Pair, places: Pair, window: Pair) -> Tensor:
    """[samples, rows, columns, channels, the window's rows, its columns]"""
    after = [(places[n] - 1) * stride[n] + window[n] - padding[n] - image.shape[n + 1] for n in (0, 1)]
    padded = F.pad(image.float(), (0, 0, padding[1], after[1], padding[0], after[0]))
    return padded.unfold(1, window[0], stride[0]).unfold(2, window[1], stride[1])


def _convolve(image: Tensor, weight: Tensor, padding: Pair, stride: Pair, spread: Pair, places: Pair) -> Tensor:
    samples, rows, columns, channels = image.shape
    wide = image.new_zeros(samples, rows * spread[0], columns * spread[1], channels)
    wide[:, :: spread[0], :: spread[1]] = image
    windows = _windows(wide, padding, stride, places, weight.shape)
    return torch.einsum("nhwcij,ijc->nhwc", windows, weight).to(image.dtype).contiguous()


def _correlate(image: Tensor, gradient: Tensor, padding: Pair, stride: Pair, sizes: Sequence[int]) -> Tensor:
    shares = image.new_zeros(sizes, dtype=torch.float32)
    windows = _windows(image, padding, stride, gradient.shape[1:3], sizes[1:3])
    shares[0] = torch.einsum("nhwcij,nhwc->ijc", windows, gradient.float())
    return shares


# The result has `places` rows and columns.
CONVOLVE = define(
    "depthwise",
    "(Tensor image, Tensor weight, int[] padding, int[] stride, int[] spread, SymInt[] places) -> Tensor",
    _convolve,
    lambda image, *rest: image.new_empty(image.shape[0], *rest[-1], image.shape[3]),
)
# Weights, one after the other, whose sum is the gradient of the convolution's.
CORRELATE = define(
    "depthwise_gradient",
    "(Tensor image, Tensor gradient, int[] padding, int[] stride, SymInt[] sizes) -> Tensor",
    _correlate,
    lambda image, *rest: image.new_empty(rest[-1], dtype=torch.float32),
)
