"""Draws and packed bits in PyTorch ops, giving what a kernel would. Each function fills a dense result."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fusecut.dialects.dtypes import math_type
from fusecut.dialects.philox import words


def _in_memory_order(dense: Tensor) -> Tensor:
    return dense.as_strided([dense.numel()], [1])


def philox(key0: Tensor, key1: Tensor, stream: int, count: int) -> Tensor:
    """The first `count` words of Philox4x32-10, as unsigned numbers in int64."""
    blocks = torch.arange((count + 3) // 4, device=key0.device)
    return words(key0, blocks | (stream << 56), key1).view(-1)[:count]


def _eager_words(seed: Tensor, offset: Tensor, threads: int, width: int, count: int) -> Tensor:
    numbers, blocks = torch.arange((count + 3) // 4, device=seed.device), width // 4
    vectors = numbers // blocks
    place = (offset >> 2) + vectors // threads * blocks + numbers % blocks
    return words(seed, place, vectors % threads).view(-1)[:count]


def draw(result: Tensor, state: Tensor, counter: int, *bounds: int, distribution: str) -> None:
    def word(stream: int) -> Tensor:
        return philox(state[0], state[1] + counter, stream, result.numel())

    def wide(stream: int) -> Tensor:
        return (word(stream) << 32) | word(stream + 1)

    def uniform(dtype: torch.dtype, stream: int) -> Tensor:
        bits = 1 - round(math.log2(torch.finfo(dtype).eps))
        source = wide(2 * stream) if bits > 32 else word(stream)
        return (source & (1 << bits) - 1).to(math_type(dtype)) * 2.0**-bits

    if distribution == "eager_mask":
        threads, width, threshold, *skipped = counter, *bounds
        offset = state[1] + (math.prod(skipped) if skipped else 0)
        values = _eager_words(state[0], offset, threads, width, result.numel()) < threshold
    elif distribution == "uniform":
        values = uniform(result.dtype, 0)
    elif distribution == "normal":
        dtype = math_type(result.dtype)
        values = ((1 - uniform(dtype, 0)).log() * -2).sqrt() * (uniform(dtype, 1) * math.tau).cos()
    else:
        low, high = bounds
        values = low + (wide(0) & (1 << 63) - 1) % (high - low)
    _in_memory_order(result).copy_(values)


def _bits(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def pack_bits(result: Tensor, mask: Tensor) -> None:
    padded = torch.constant_pad_nd(_in_memory_order(mask), [0, -mask.numel() % 8])
    result.copy_((padded.view(-1, 8) * _bits(mask.device)).sum(1))


def unpack_bits(result: Tensor, packed: Tensor) -> None:
    _in_memory_order(result).copy_((packed[:, None] & _bits(packed.device)).view(-1)[: result.numel()])
