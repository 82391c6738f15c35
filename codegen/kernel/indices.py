"""Index arithmetic. Positions stay polynomials, over symbols that name SSA values, until an op needs their value.

That way the algebra that lowered the views also proves which accesses are contiguous and aligned.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import TypeAlias

from fusecut.codegen.kernel.builder import Builder, Val
from fusecut.codegen.kernel.interface import Interface
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Call, Expr, Size

Point: TypeAlias = Mapping[str, Size]  # axis -> position


def unclamped(offset: Size, varies: Callable[[str], bool]) -> tuple[Size, list[tuple[Size, Size]]]:
    """`offset` without the clamps that vary, and the position and limit of each."""
    total: Size = 0
    clamps = []
    for monomial, factor in expr.terms(offset).items():
        atom = monomial[0] if len(monomial) == 1 else None
        if isinstance(atom, Call) and atom.op == "within" and any(map(varies, atom.symbols)):
            inner, nested = unclamped(atom.args[0], varies)
            total += factor * inner
            clamps += [*nested, (inner, atom.args[1])]
        else:
            total += Expr({monomial: factor}) if monomial else factor
    return total, clamps


class Indices:
    def __init__(self, builder: Builder, interface: Interface, wide: bool) -> None:
        self.builder, self.interface = builder, interface
        self.element = "i64" if wide else "i32"
        self.ranges: dict[str, Size] = {}
        self.values: dict[str, Val] = {}

    def named(self, value: Val, limit: Size) -> Expr:
        """A symbol for an integer that lies in `[0, limit)`."""
        if value.element == "index":
            value = self.builder.convert("arith.index_castui", value, self.element)
        value = self.builder.resize(value, self.element)
        self.values[value.name], self.ranges[value.name] = value, limit
        return expr.symbol(value.name)

    def lane(self, lanes: int) -> Size:
        """Each lane's own number."""
        return self.named(self.builder.iota(self.element, lanes), lanes) if lanes > 1 else 0

    def varies(self, name: str) -> bool:
        return name in self.values and self.values[name].lanes > 1

    def lanes(self, position: Size) -> int:
        return max((self.values[name].lanes for name in expr.symbols(position) if name in self.values), default=1)

    def affine(self, position: Size) -> tuple[Size, Size] | None:
        """The first lane's position and the step between lanes, if all steps are equal."""
        lane = self.lane(self.lanes(position))
        step = expr.coefficients(position, dict.fromkeys(expr.symbols(lane), 0)).get(tuple(expr.symbols(lane)), 0)
        first = position - step * lane
        return None if self.lanes(first) > 1 or self.lanes(step) > 1 else (first, step)

    def unflatten(self, position: Size, axes: Mapping[str, Size]) -> dict[str, Size]:
        """A position below the product of the sizes, as one position on each axis. The last axis is the fastest."""
        point: dict[str, Size] = dict.fromkeys(axes, 0)
        long = [axis for axis, size in axes.items() if size != 1]
        for axis in reversed(long[1:]):
            whole, size = self.value(position), self.value(axes[axis])
            point[axis] = self.named(self.builder.arith("remui", whole, size), axes[axis])
            outer = expr.product(axes[other] for other in long[: long.index(axis)])
            position = self.named(self.builder.arith("divui", whole, size), outer)
        return point | dict.fromkeys(long[:1], position)

    def clamped(self, position: Size, limit: Size) -> tuple[Size, Val | None]:
        """A position that is safe to read, and whether it is the one asked for. None if it always is."""
        if expr.at_most(position + 1, limit, self.ranges):
            return position, None
        b, value = self.builder, self.value(position)
        return self.named(b.arith("minsi", value, self.value(limit - 1)), limit), self.below(position, limit)

    def below(self, position: Size, limit: Size) -> Val:
        return self.builder.compare("slt", self.value(position), self.value(limit))

    def loop(
        self,
        bounds: tuple[Size, Size, Size],
        carried: Sequence[Val],
        body: Callable[[Size, list[Val]], Sequence[Val] | None],
        limit: Size | None = None,
    ) -> list[Val]:
        """A loop from start to stop by step. `limit`, in size symbols alone, bounds the counter if stop cannot."""
        start, stop, step = map(self.value, bounds)
        limit = bounds[1] if limit is None else limit
        return self.builder.loop((start, stop, step), carried, lambda i, state: body(self.named(i, limit), state))

    def value(self, position: Size) -> Val:
        b = self.builder
        if isinstance(position, int):
            return b.constant(position, self.element)
        if position not in b.known:
            parts = [
                self._monomial(monomial, factor) for monomial, factor in sorted(position.terms.items(), reverse=True)
            ]
            b.known[position] = reduce(lambda x, y: b.arith("addi", x, y), sorted(parts, key=lambda part: part.lanes))
        return b.known[position]

    def subscript(self, position: Size) -> Val:
        """A scalar position as an `index`. Its constant is added last, where it folds into the address."""
        b, constant = self.builder, expr.terms(position).get((), 0)
        if isinstance(position, int):
            return b.constant(position, "index")
        base = b.convert("arith.index_cast", self.value(position - constant), "index")
        return b.arith("addi", base, constant) if constant else base

    def _monomial(self, atoms: Sequence[str], factor: int) -> Val:
        factors = [*map(self._atom, atoms), *([self.value(factor)] if factor != 1 or not atoms else [])]
        return reduce(lambda x, y: self.builder.arith("muli", x, y), sorted(factors, key=lambda value: value.lanes))

    def _atom(self, atom: str) -> Val:
        b = self.builder
        if atom in self.values:
            return self.values[atom]
        if not isinstance(atom, Call) or self.values.keys().isdisjoint(atom.symbols):  # the host evaluates it
            return b.resize(self.interface.constant(Expr({(atom,): 1})), self.element)
        left, right = map(self.value, atom.args)
        if atom.op == "within":
            return b.arith("minui", left, b.arith("subi", right, 1))
        if atom.op in ("min", "max"):
            return b.arith(f"{atom.op}si", left, right)
        if expr.at_most(0, atom.args[0], self.ranges):
            return b.arith("divui" if atom.op == "//" else "remui", left, right)
        rest = b.arith("remsi", left, right)
        negative = b.compare("slt", rest, 0)
        if atom.op == "%":
            return b.select(negative, b.arith("addi", rest, right), rest)
        return b.arith("subi", b.arith("divsi", left, right), b.resize(negative, self.element, signed=False))
