"""Scalar expressions: what one iteration of a kernel computes. Equal terms are the same object."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import torch

from fusecut.dialects.dtypes import FLOAT8S, HALVES
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size

Operand: TypeAlias = "Term | float"
COMPARISONS = ("eq", "ne", "lt", "le")


class Address(NamedTuple):
    """The data of a `load`, `index` or `philox` term. `names` are the symbols that stand for its last arguments."""

    buffer: int | None
    offset: Size
    names: tuple[str, ...] = ()


class Check(NamedTuple):
    """The data of a `checked` term: an index that must lie in `[0, size)`, and the error to report otherwise."""

    size: Size
    error: int


class Fold(NamedTuple):
    """The data of a `reduce` term. It folds the reduced axes, or with `across_rows` the kept ones."""

    op: str
    across_rows: bool = False
    # Whether it crosses only the rows of one segment.
    by_segment: bool = False


class Term:
    """Leaves are `const`, `scalar` (an operand passed by value), `index` and `load`. The rest are primitives."""

    __slots__ = ("__weakref__", "args", "data", "dtype", "op", "reductions")
    op: str
    dtype: torch.dtype
    args: tuple[Term, ...]
    data: Any
    reductions: frozenset[Term]  # the nearest `reduce` terms that it depends on, or itself

    def __add__(self, other: Operand) -> Term:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Term:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Term:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Term:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Term:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Term:
        return apply("div", other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Term:
        return apply("neg", self)

    def __and__(self, other: Operand) -> Term:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Term:
        return apply("or", self, other)

    def __invert__(self) -> Term:
        return apply("xor", self, -1)

    def __lt__(self, other: Operand) -> Term:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Term:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Term:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Term:
        return apply("le", other, self)

    def eq(self, other: Operand) -> Term:
        return apply("eq", self, other)

    def ne(self, other: Operand) -> Term:
        return apply("ne", self, other)

    def is_const(self, value: float | None = None) -> bool:
        return self.op == "const" and (value is None or self.data == value)

    def to(self, dtype: torch.dtype) -> Term:
        if dtype == self.dtype:
            return self
        if dtype in FLOAT8S or self.dtype in FLOAT8S:
            wide = make("cast", torch.float32, (self,)) if self.dtype in FLOAT8S else self.to(torch.float32)
            return make("cast", dtype, (wide,)) if dtype in FLOAT8S else wide.to(dtype)
        if self.is_const() and (dtype.is_floating_point or not self.dtype.is_floating_point):
            return const(self.data, dtype)
        if self.op == "cast" and self.dtype == torch.float32 and self.args[0].dtype == dtype and dtype in HALVES:
            return self.args[0]
        # Halves are only a storage format: they convert to and from float32 alone, as in c10.
        if (dtype in HALVES or self.dtype in HALVES) and torch.float32 not in (dtype, self.dtype):
            return self.to(torch.float32).to(dtype)
        return self.ne(0) if dtype == torch.bool else make("cast", dtype, (self,))


_interned: WeakValueDictionary[tuple, Term] = WeakValueDictionary()


def make(op: str, dtype: torch.dtype, args: tuple[Term, ...] = (), data: Any = None) -> Term:
    key = (op, dtype, args, repr(data) if op == "const" else data)
    term = _interned.get(key)
    if term is None:
        term = _interned[key] = Term()
        term.op, term.dtype, term.args, term.data = op, dtype, args, data
        term.reductions = frozenset([term]) if op == "reduce" else frozenset().union(*(a.reductions for a in args))
    return term


def const(value: float, dtype: torch.dtype) -> Term:
    """`value` as `dtype` holds it: floats round and integers wrap."""
    if dtype == torch.bool:
        value = bool(value)
    elif dtype.is_floating_point:
        value = _round(float(value), dtype)
    else:
        info = torch.iinfo(dtype)
        value = (int(value) - info.min) % (1 << info.bits) + info.min
    return make("const", dtype, (), value)


def _round(value: float, dtype: torch.dtype) -> float:
    if dtype == torch.float64 or value == 0 or not math.isfinite(value):
        return value
    if dtype in HALVES and not math.isfinite(value := _round(value, torch.float32)):
        return value
    info = torch.finfo(dtype)
    unit = max(2.0 ** (math.frexp(value)[1] - 1), info.tiny) * info.eps
    rounded = abs(round(value / unit)) * unit
    return math.copysign(rounded if rounded <= info.max else math.inf, value)


def _coerce(operands: Iterable[Operand]) -> tuple[Term, ...]:
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Term))
    return tuple(operand if isinstance(operand, Term) else const(operand, dtype) for operand in operands)


def apply(op: str, *operands: Operand) -> Term:
    """A primitive on operands of one dtype, which Python numbers take on."""
    args = _coerce(operands)
    dtype = args[0].dtype
    if dtype == torch.bool:
        op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
    if op == "mul" or (op == "and" and dtype == torch.bool):
        for one, other in (args, args[::-1]):
            if one.is_const(1):
                return other
            if op == "and" and one.is_const():
                return one
    return make(op, torch.bool if op in COMPARISONS else dtype, args)


def select(condition: Term, if_true: Operand, if_false: Operand) -> Term:
    args = _coerce((if_true, if_false))
    if condition.is_const() or args[0] is args[1]:
        return args[0] if condition.data else args[1]
    return make("select", args[0].dtype, (condition, *args))


def reachable(roots: Iterable[Term], into_reductions: bool = True) -> list[Term]:
    """Every term that `roots` need, operands first."""
    found: dict[Term, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        term, expanded = stack.pop()
        if expanded:
            found[term] = None
        elif term not in found:
            stack.append((term, True))
            if into_reductions or term.op != "reduce":
                stack.extend((arg, False) for arg in reversed(term.args))
    return list(found)


def rewrite(roots: Iterable[Term], change: Callable[[Term], Term]) -> dict[Term, Term]:
    """Applies `change` to every term, operands first, and returns old -> new."""
    new: dict[Term, Term] = {}
    for term in reachable(roots):
        new[term] = change(make(term.op, term.dtype, tuple(new[arg] for arg in term.args), term.data))
    return new


def size_symbols(term: Term) -> frozenset[str]:
    if isinstance(term.data, Address):
        return expr.symbols(term.data.offset)
    return expr.symbols(term.data.size) if isinstance(term.data, Check) else frozenset()
