"""Random numbers as a pure function of a state, a counter and a position."""

from __future__ import annotations

import math
import operator
from bisect import bisect_left
from functools import reduce
from typing import Any

import torch

from fusecut.dialects.dtypes import math_type
from fusecut.dialects.ir import attributes as attr, expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Node, Value
from fusecut.dialects.scalar import terms
from fusecut.dialects.scalar.indexing import Index
from fusecut.dialects.scalar.operands import Operands
from fusecut.dialects.scalar.terms import Term, apply


def draw(at: Operands, node: Node, index: Index) -> Term:
    """Element i of a draw depends on the state, the draw's counter and i alone."""
    state, counter, *bounds = node.args
    layout, distribution = node.result.layout, node.attrs[attr.DISTRIBUTION]
    position = expr.dot(index, layout.strides)
    if distribution == "eager_mask":
        return _eager_mask(at, position, *node.args)
    key = (at.load(state, [0]), at.load(state, [1]) + at.broadcast(counter, (), torch.int64))

    def word(stream: int) -> Term:
        return at.philox(key, position, stream)

    def wide(stream: int) -> Term:
        return apply("shl", word(stream).to(torch.int64), 32) | (word(stream + 1).to(torch.int64) & 0xFFFFFFFF)

    def uniform(dtype: torch.dtype, stream: int) -> Term:
        """As many random bits as the dtype holds, so that the result never rounds up to 1."""
        bits = 1 - round(math.log2(torch.finfo(dtype).eps))
        source = wide(2 * stream) if bits > 32 else word(stream)
        return (source & (1 << bits) - 1).to(math_type(dtype)) * 2.0**-bits

    if distribution == "uniform":
        return uniform(layout.dtype, 0)
    if distribution == "normal":  # Box-Muller
        dtype = math_type(layout.dtype)
        return apply("sqrt", apply("log", 1 - uniform(dtype, 0)) * -2) * apply("cos", uniform(dtype, 1) * math.tau)
    low, high = (at.broadcast(bound, (), torch.int64) for bound in bounds)
    return low + apply("rem", wide(0) & (1 << 63) - 1, high - low)


def _eager_mask(
    at: Operands, position: Size, state: Value, threads: int, width: int, threshold: int, *skipped: Any
) -> Term:
    """Whether PyTorch's CUDA dropout keeps an element, when each of its `threads` takes `width` at a time.

    It starts past the state's offset by the product of `skipped`, if there are any.
    """
    grid, offset = (terms.const(number, torch.int32) for number in (threads, width)), at.load(state, [1])
    if skipped:
        offset += reduce(operator.mul, (at.broadcast(each, (), torch.int64) for each in skipped))
    word = at.addressed("philox", torch.int32, None, position, at.load(state, [0]), offset, *grid)
    return apply("xor", word, 1 << 31) < threshold - (1 << 31)  # an unsigned comparison


def eager_threshold(p: float) -> int:
    """The first word that eager drops: it keeps an element if cuRAND's float in (0, 1] is below `1 - p`."""
    return bisect_left(range(1 << 32), single(1 - p), key=lambda word: single(single(word) * 2.0**-32 + 2.0**-33))


def eager_advance(elements: Any, threads: int, unit: int) -> Any:
    return expr.ceildiv(elements, threads * unit) * unit


def single(number: float) -> float:
    """`number` rounded to float32."""
    return terms.const(number, torch.float32).data
