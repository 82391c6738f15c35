"""Depthwise convolutions with a stride of 1, as PyTorch ops. They run as defined here if a kernel fails to compile.

Images are [samples, rows, columns, channels], and weights [rows, columns, channels] in float32. All are contiguous.
`padding` is the zeros above and to the left, and may be negative. The sizes of the other operands give the rest.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusecut.dialects.custom_ops import define

# The channels that a thread takes at once.
LANES = 4


def _windows(image: Tensor, padding: Sequence[int], places: Sequence[int], window: Sequence[int]) -> Tensor:
    """[samples, rows, columns, channels, the window's rows, its columns]"""
    after = [places[n] + window[n] - 1 - padding[n] - image.shape[n + 1] for n in (0, 1)]
    padded = F.pad(image.float(), (0, 0, padding[1], after[1], padding[0], after[0]))
    return padded.unfold(1, window[0], 1).unfold(2, window[1], 1)


def _convolve(image: Tensor, weight: Tensor, padding: Sequence[int], places: Sequence[int]) -> Tensor:
    windows = _windows(image, padding, places, weight.shape)
    return torch.einsum("nhwcij,ijc->nhwc", windows, weight).to(image.dtype).contiguous()


def _correlate(image: Tensor, gradient: Tensor, padding: Sequence[int], sizes: Sequence[int]) -> Tensor:
    shares = image.new_zeros(sizes, dtype=torch.float32)
    windows = _windows(image, padding, gradient.shape[1:3], sizes[1:3])
    shares[0] = torch.einsum("nhwcij,nhwc->ijc", windows, gradient.float())
    return shares


# The result has `places` rows and columns.
CONVOLVE = define(
    "depthwise",
    "(Tensor image, Tensor weight, int[] padding, SymInt[] places) -> Tensor",
    _convolve,
    lambda image, weight, padding, places: image.new_empty(image.shape[0], *places, image.shape[3]),
)
# Weights, one after the other, whose sum is the gradient of the convolution's.
CORRELATE = define(
    "depthwise_gradient",
    "(Tensor image, Tensor gradient, int[] padding, SymInt[] sizes) -> Tensor",
    _correlate,
    lambda image, gradient, padding, sizes: image.new_empty(sizes, dtype=torch.float32),
)
