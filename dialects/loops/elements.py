"""One element of an op's result as a term, whatever the op's kind."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any

import torch

from fusecut.dialects import facts
from fusecut.dialects.dtypes import math_type
from fusecut.dialects.facts import FACTS, Kind
from fusecut.dialects.ir import attributes as attr, expr, graph
from fusecut.dialects.ir.expr import Expr, Size
from fusecut.dialects.ir.graph import Node, Value, frozen
from fusecut.dialects.scalar import terms
from fusecut.dialects.scalar.terms import Address, Check, Term, apply, const

# A reduction of this few elements is written out, and then fuses like a pointwise op.
MAX_UNROLL = 8
SCALAR_DTYPES = {"int": torch.int64, "float": torch.float64, "bool": torch.bool}


class Unfusable(Exception):
    """These ops cannot share a kernel. The message says why."""


def signature(node: Node) -> tuple:
    """Everything about one op that its lowering depends on, apart from where its operands come from."""

    def described(value: Value) -> Any:
        return (value.layout, value.offset, value.root.layout) if value.layout else value.kind

    return node.target, frozen(node.args, described), node.result.layout, attr.lowering_key(node.attrs)


def needs_a_loop(node: Node) -> bool:
    """Whether `node` is a reduction too long to write out."""
    if facts.kind_of(node) is not Kind.REDUCTION:
        return False
    count = reduced_count(node)
    return not isinstance(count, int) or count > MAX_UNROLL


def reduced_count(node: Node) -> Size:
    return expr.product(node.args[0].layout.sizes[dim] for dim in facts.reduced_dims(node))


def loop_shape(node: Node) -> Sequence[Size]:
    """The sizes that the op iterates over."""
    if node.target == graph.UPDATE:
        return FACTS[node.overload].lowering.shape(node)
    if node.target == graph.PACK_BITS or needs_a_loop(node):
        return node.args[0].layout.sizes
    return node.result.layout.sizes


def kept_index(node: Node, index: Sequence[Size]) -> list[Size]:
    """The position in a reduction's result that a position in its operand goes to."""
    dims = facts.reduced_dims(node)
    if node.result.layout.rank == len(index):
        return [0 if dim in dims else i for dim, i in enumerate(index)]
    return [i for dim, i in enumerate(index) if dim not in dims]


def fold_op(node: Node) -> str:
    op, dtype = FACTS[node.target].lowering, node.result.layout.dtype
    if dtype == torch.bool:
        return {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
    return "add" if op == "mean" else op


class Elements:
    """What the ops' lowerings call. A subclass says what reading a tensor gives."""

    def __init__(self, ranges: dict[str, Size]) -> None:
        self.ranges = dict(ranges)
        self.indirect: dict[str, Term] = {}

    def read(self, root: Value, offset: Size, index: Sequence[Size] | None) -> Term:
        """The element `offset` past the first of `root`, whose `index` is given where it is known."""
        raise NotImplementedError

    def unroll_over(self, position: Size, pieces: Sequence[Size]) -> None:
        """Says that what is computed at `position` depends on which of these consecutive pieces it falls in."""

    def align(self, position: Size, boundary: Size) -> None:
        """Says that `position` is about to be divided by `boundary`."""

    def unravel(self, root: Value, offset: Size) -> list[Size]:
        layout = root.layout
        dims = [dim for dim in layout.order if layout.sizes[dim] != 1]
        index: list[Size] = [0] * layout.rank
        for dim in dims:
            self.align(offset, layout.strides[dim])
            index[dim] = expr.floordiv(offset, layout.strides[dim], self.ranges)
            if dim != dims[0]:
                index[dim] = expr.mod(index[dim], layout.sizes[dim], self.ranges)
        return index

    def load(self, value: Value, index: Sequence[Size]) -> Term:
        layout, root = value.layout, value.root
        index = [0 if size == 1 else i for size, i in zip(layout.sizes, index, strict=True)]
        return self.read(root, value.offset + expr.dot(index, layout.strides), index if root is value else None)

    def broadcast(self, arg: Any, index: Sequence[Size], dtype: torch.dtype | None = None) -> Term:
        """A tensor's element under broadcasting, or a scalar argument."""
        if isinstance(arg, Value):
            if arg.layout:
                term = self.load(arg, ([0] * arg.layout.rank + list(index))[len(index) :])
            else:
                term = self.read(arg, 0, ())
        elif isinstance(arg, Expr):
            term = self.index(arg)
        else:
            dtype = dtype or SCALAR_DTYPES[type(arg).__name__]
            if not dtype.is_floating_point and dtype != torch.bool and not math.isfinite(arg):
                raise Unfusable(f"{arg} does not fit {dtype}")
            term = const(arg, dtype)
        return term.to(dtype or term.dtype)

    def addressed(self, op: str, dtype: torch.dtype, buffer: int | None, offset: Size, *leading: Term) -> Term:
        names = tuple(sorted(expr.symbols(offset) & self.indirect.keys()))
        return terms.make(op, dtype, (*leading, *map(self.indirect.__getitem__, names)), Address(buffer, offset, names))

    def index(self, position: Size) -> Term:
        if isinstance(position, int):
            return const(position, torch.int64)
        return self.addressed("index", torch.int64, None, position)

    def philox(self, key: tuple[Term, Term], position: Size, stream: int) -> Term:
        return self.addressed("philox", torch.int32, None, position, *key, const(stream, torch.int32))

    def checked(self, position: Term, size: Size, error: int) -> Size:
        """A symbol for a run-time index, which is reported and made harmless if it is outside `[0, size)`."""
        term = terms.make("checked", torch.int64, (position.to(torch.int64),), Check(size, error))
        name = next((name for name, known in self.indirect.items() if known is term), f"i{len(self.indirect)}")
        self.indirect[name], self.ranges[name] = term, expr.maximum(size, 2)  # a range of 1 would simplify it away
        return expr.symbol(name)

    def inside(self, position: Size, size: Size) -> tuple[Term, Size]:
        """Whether `0 <= position < size`, and a position that is safe to read either way."""
        inside = const(True, torch.bool)
        for low, high in ((0, position), (position + 1, size)):
            if expr.at_most(high + 1, low, self.ranges):
                return const(False, torch.bool), 0
            if not expr.at_most(low, high, self.ranges):
                inside &= self.index(high - low) >= 0
        return inside, expr.within(position, size, self.ranges)

    def compute(self, node: Node, index: Sequence[Size]) -> Term:
        """An element of a result that needs no loop."""
        if facts.kind_of(node) is not Kind.REDUCTION:
            return FACTS[node.target].lowering(self, node, index).to(node.result.layout.dtype)
        sizes, dims = node.args[0].layout.sizes, facts.reduced_dims(node)
        kept = iter(index if len(index) < len(sizes) else [i for dim, i in enumerate(index) if dim not in dims])
        choices = [range(size) if dim in dims else [next(kept)] for dim, size in enumerate(sizes)]
        parts = [self.summand(node, position) for position in product(*choices)]
        return self.finish(node, reduce(lambda a, b: apply(fold_op(node), a, b), parts))

    def summand(self, node: Node, index: Sequence[Size]) -> Term:
        dtype = torch.bool if fold_op(node) in ("or", "and") else node.result.layout.dtype
        return self.load(node.args[0], index).to(dtype).to(math_type(dtype))

    def finish(self, node: Node, folded: Term) -> Term:
        if FACTS[node.target].lowering == "mean":
            folded = folded / self.index(reduced_count(node)).to(folded.dtype)
        return folded.to(node.result.layout.dtype)
