"""Which axis of an op's result comes from which axes of its operands, and whether the op is linear in some of them.

Both are read off the op's scalar formula, so an op that has one needs no entry here.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusecut.dialects import facts
from fusecut.dialects.facts import FACTS, Kind
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.expr import Expr, Size
from fusecut.dialects.ir.graph import Node, Value
from fusecut.dialects.scalar import terms
from fusecut.dialects.scalar.terms import Term

Labels = tuple[int | None, ...]


@dataclass(frozen=True)
class Axes:
    """As in an einsum, dimensions with one label run together, and those of size 1 broadcast.

    A stretch of a label's range can be computed from that stretch of the operands. A dimension that must be whole has
    no label. A label that the result lacks is folded.
    """

    result: Labels
    operands: dict[Value, Labels]
    # How, as in `Fact.lowering`. None if parts cannot be folded one by one.
    fold: str | None = None


def axes_of(node: Node) -> Axes | None:
    if node.target == graph.MATMUL:
        return _of_matmul(node)
    if facts.why_not_fusable(node) is not None:
        return None
    if facts.kind_of(node) is not Kind.REDUCTION:
        return _Probe(node).axes() if _has_formula(node) else None
    labels, folded = range(node.args[0].layout.rank), facts.reduced_dims(node)
    kept = [None if label in folded else label for label in labels]
    result = kept if len(kept) == node.result.layout.rank else [label for label in kept if label is not None]
    return Axes(tuple(result), {node.args[0]: tuple(labels)}, FACTS[node.target].lowering)


def _of_matmul(node: Node) -> Axes | None:
    (left, right, summand), result = node.args, tuple(range(node.result.layout.rank))
    *batch, rows, columns = result
    operands: dict[Value, Labels] = {left: (*batch, rows, len(result)), right: (*batch, len(result), columns)}
    operands |= {summand: result[len(result) - summand.layout.rank :]} if summand else {}
    return Axes(result, operands, None if summand else "add") if len(operands) == len(node.operands) else None


def is_linear(node: Node, varying: Collection[Value]) -> bool:
    """Whether scaling these operands by one factor scales the result by it. Where they are zero, so is the result."""
    if node.target == graph.MATMUL:
        left, right, summand = node.args
        return (left in varying) != (right in varying) and (summand is None or summand in varying)
    if facts.why_not_fusable(node) is not None or not node.result.layout.dtype.is_floating_point:
        return False
    if facts.kind_of(node) is Kind.REDUCTION:
        return FACTS[node.target].lowering in ("add", "mean") and node.args[0] in varying
    return _has_formula(node) and _is_linear(_Probe(node).term, varying)


def formula_of(node: Node) -> Term | None:
    """An element of a pointwise op or a gather. Each leaf is an `operand`, whose data is its value."""
    return _Probe(node).term if facts.why_not_fusable(node) is None and _has_formula(node) else None


def _is_linear(term: Term, varying: Collection[Value]) -> bool:
    def varies(each: Term) -> bool:
        return any(leaf.op == "operand" and leaf.data in varying for leaf in terms.reachable([each]))

    def scales(first: Term, *factors: Term) -> bool:
        return _is_linear(first, varying) and not any(map(varies, factors))

    match term.op, term.args:
        case "operand", _:
            return term.data in varying
        case ("add" | "sub" | "neg" | "cast", parts) if term.dtype.is_floating_point:
            return all(map(scales, parts))
        case "mul" | "fma", (left, right, *summand):
            return (scales(left, right) or scales(right, left)) and all(map(scales, summand))
        case "div" | "div_by_constant", parts:
            return scales(*parts)
        case "select", (condition, *choices):
            return all(scales(choice, condition) for choice in choices)
    return term.is_const(0)


def _has_formula(node: Node) -> bool:
    by_position = node.target in (graph.DRAW, graph.PACK_BITS, graph.UNPACK_BITS, *facts.POOLING)
    return facts.kind_of(node) in (Kind.POINTWISE, Kind.GATHER) and not by_position


class _Probe:
    """Evaluates a formula at a symbolic index, as its `Operands`, and notes where it reads."""

    def __init__(self, node: Node) -> None:
        self.sizes = node.result.layout.sizes
        self.symbols = [expr.symbol(f"i{dim}") for dim in range(len(self.sizes))]
        self.ranges = {str(symbol): size for symbol, size in zip(self.symbols, self.sizes)}
        self.reads: list[tuple[Value, Sequence[Size]]] = []
        # The symbols with which the formula computes.
        self.used: set[str] = set()
        self.term: Term = FACTS[node.target].lowering(self, node, self.symbols)

    def axes(self) -> Axes:
        first = dict(reversed(self.reads))
        for value, index in self.reads:
            for size, position, other in zip(value.layout.sizes, index, first[value]):
                if position != other or size not in (1, self.ranges.get(str(position))):
                    self.used |= expr.symbols(position, other)
        labels = {symbol: dim for dim, symbol in enumerate(self.symbols) if str(symbol) not in self.used}
        operands = {value: tuple(labels.get(each) for each in index) for value, index in first.items()}  # type: ignore[arg-type]
        return Axes(tuple(map(labels.get, self.symbols)), operands)

    def load(self, value: Value, index: Sequence[Size]) -> Term:
        self.reads.append((value, index))
        self.used |= expr.symbols(*(each for each in index if each not in self.symbols))
        maker = value.root.node
        if maker and not maker.operands and facts.kind_of(maker) is Kind.POINTWISE:
            return _Probe(maker).term.to(value.layout.dtype)
        return terms.make("operand", value.layout.dtype, (), value)

    def broadcast(self, arg: Any, index: Sequence[Size], dtype: torch.dtype | None = None) -> Term:
        if isinstance(arg, Value) and arg.layout:
            return self.load(arg, ([0] * arg.layout.rank + list(index))[len(index) :]).to(dtype or arg.layout.dtype)
        dtype = dtype or torch.float64
        return terms.const(0, dtype) if arg == 0 else terms.make("operand", dtype, (), repr(arg))

    def index(self, position: Size) -> Term:
        self.used |= expr.symbols(position)
        return terms.make("operand", torch.int64, (), position)

    def checked(self, position: Term, size: Size, error: int) -> Expr:
        return expr.symbol("chosen")

    def inside(self, position: Size, size: Size) -> tuple[Term, Size]:
        if self.ranges.get(str(position)) == size:
            return terms.const(True, torch.bool), position
        return self.index(position) >= 0, expr.symbol("moved")

    def unroll_over(self, position: Size, pieces: Sequence[Size]) -> None:
        pass
