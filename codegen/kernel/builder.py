"""Writes the text of one MLIR function in the `arith`, `vector` and `scf` dialects. Equal pure ops are written once."""

from __future__ import annotations

import struct
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple


class Val(NamedTuple):
    """An SSA value: a scalar, or a vector of `lanes` elements."""

    name: str
    element: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    def __str__(self) -> str:
        return f"%{self.name}"


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"vector<{lanes}x{element}>"


def bits(element: str) -> int:
    return int(element.lstrip("bfi"))


def _listed(values: Sequence[object]) -> str:
    return ", ".join(map(str, values))


def _types(values: Sequence[Val]) -> str:
    return _listed([value.type for value in values])


def _literal(value: float, element: str) -> str:
    if element in ("f32", "f64"):
        return "0x" + struct.pack(">f" if element == "f32" else ">d", value).hex().upper()
    return str(bool(value)).lower() if element == "i1" else str(int(value))


class Builder:
    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.known: ChainMap[Hashable, Val] = ChainMap()
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._serial = count()

    def text(self) -> str:
        return "\n".join((*self._prologue, *self._lines))

    def fresh(self, element: str, lanes: int = 1) -> Val:
        return Val(f"v{next(self._serial)}", element, lanes)

    def do(self, text: str) -> None:
        self._lines.append(text)

    def effect(self, text: str, element: str, lanes: int = 1) -> Val:
        """An op that must run here, even if an equal one has run."""
        result = self.fresh(element, lanes)
        self.do(f"{result} = {text}")
        return result

    def op(self, text: str, element: str, lanes: int = 1) -> Val:
        known = self.known.get(text)
        if known is None:
            known = self.known[text] = self.effect(text, element, lanes)
        return known

    def hoisted(self, text: str, element: str, lanes: int = 1) -> Val:
        """An op at the top of the function. Its operands must be hoisted too."""
        outermost = self.known.maps[-1]
        if ("hoisted", text) not in outermost:
            outermost["hoisted", text] = result = self.fresh(element, lanes)
            self._prologue.append(f"{result} = {text}")
        return outermost["hoisted", text]

    def constant(self, value: float, element: str, lanes: int = 1) -> Val:
        if lanes > 1:
            text = f"dense<{_literal(value, element)}> : {vector_type(element, lanes)}"
        else:
            text = _literal(value, element) + ("" if element == "i1" else f" : {element}")
        return self.hoisted(f"arith.constant {text}", element, lanes)

    def iota(self, element: str, lanes: int) -> Val:
        return self.hoisted(f"arith.constant dense<{list(range(lanes))}> : vector<{lanes}x{element}>", element, lanes)

    def splat(self, value: Val, lanes: int) -> Val:
        if value.lanes == lanes:
            return value
        target = vector_type(value.element, lanes)
        return self.op(f"vector.broadcast {value} : {value.type} to {target}", value.element, lanes)

    def alike(self, *operands: Val | float) -> list[Val]:
        """The operands with equally many lanes. Python numbers take the first value's element type."""
        values = [operand for operand in operands if isinstance(operand, Val)]
        lanes = max(value.lanes for value in values)
        return [
            self.splat(operand, lanes) if isinstance(operand, Val) else self.constant(operand, values[0].element, lanes)
            for operand in operands
        ]

    def lane(self, value: Val, number: int) -> Val:
        if value.lanes == 1:
            return value
        return self.op(f"vector.extract {value}[{number}] : {value.element} from {value.type}", value.element)

    def pack(self, values: Sequence[Val]) -> Val:
        if len(values) == 1:
            return values[0]
        element, lanes = values[0].element, len(values)
        return self.op(f"vector.from_elements {_listed(values)} : {vector_type(element, lanes)}", element, lanes)

    def shuffle(self, value: Val, picks: Sequence[int], second: Val | None = None) -> Val:
        """The lanes of `second` are numbered after those of `value`."""
        if len(picks) == 1:
            return self.lane(value, picks[0])
        text = f"vector.shuffle {value}, {second or value} {list(picks)} : {value.type}, {value.type}"
        return self.op(text, value.element, len(picks))

    def column(self, rows: Sequence[Val], lane: int) -> Val:
        """One lane of each row. This costs nothing where each lane is a register."""
        return self.pack([self.lane(row, lane) for row in rows])

    def column_by_shuffles(self, rows: Sequence[Val], lane: int) -> Val:
        """`column` for powers of two. All n columns together take n log n shuffles, a third of what LLVM finds."""
        done = 1  # each row holds runs of this many elements of a column
        while len(rows) > 1:
            width = rows[0].lanes
            picks = [k + (lane & done) + (width - done if k & done else 0) for k in range(width)]
            if done == width:
                picks, lane = list(range(2 * width)), 0
            rows, done = [self.shuffle(a, picks, b) for a, b in zip(rows[::2], rows[1::2])], 2 * done
        return self.shuffle(rows[0], range(lane - lane % done, lane - lane % done + done))

    def per_lane(self, function: Callable[..., Val], *operands: Val) -> Val:
        lanes = max(operand.lanes for operand in operands)
        return self.pack([function(*(self.lane(operand, k) for operand in operands)) for k in range(lanes)])

    def across_lanes(self, value: Val, combine: Callable[[Val, Val], Val]) -> Val:
        while (half := value.lanes // 2) > 0:
            value = combine(self.shuffle(value, range(half)), self.shuffle(value, range(half, 2 * half)))
        return value

    def arith(self, name: str, *operands: Val | float) -> Val:
        values = self.alike(*operands)
        return self.op(f"arith.{name} {_listed(values)} : {values[0].type}", *values[0][1:])

    def intrinsic(self, name: str, *operands: Val | float) -> Val:
        """An LLVM intrinsic, which IREE leaves alone where it would approximate the `math` dialect's op."""
        values = self.alike(*operands)
        return self.op(f"llvm.intr.{name}({_listed(values)}) : ({_types(values)}) -> {values[0].type}", *values[0][1:])

    def convert(self, name: str, value: Val, element: str) -> Val:
        return self.op(f"{name} {value} : {value.type} to {vector_type(element, value.lanes)}", element, value.lanes)

    def resize(self, value: Val, element: str, signed: bool = True) -> Val:
        """An integer in another width."""
        if value.element == element:
            return value
        name = "trunci" if bits(element) < bits(value.element) else "extsi" if signed else "extui"
        return self.convert(f"arith.{name}", value, element)

    def compare(self, predicate: str, left: Val | float, right: Val | float) -> Val:
        a, b = self.alike(left, right)
        return self.op(f"arith.cmp{a.element[0]} {predicate}, {a}, {b} : {a.type}", "i1", a.lanes)

    def select(self, condition: Val, if_true: Val | float, if_false: Val | float) -> Val:
        a, b = (self.splat(value, max(value.lanes, condition.lanes)) for value in self.alike(if_true, if_false))
        mask = f"{condition.type}, " if condition.lanes > 1 else ""
        return self.op(f"arith.select {condition}, {a}, {b} : {mask}{a.type}", a.element, a.lanes)

    def call(self, name: str, *operands: Val, attributes: str = "") -> Val:
        """A scalar function from a math library, on each lane."""
        element = operands[0].element
        signature = f"({_listed([element] * len(operands))}) -> {element}"
        self.declarations[f"func.func private @{name}{signature} {attributes}"] = None
        return self.per_lane(lambda *xs: self.op(f"func.call @{name}({_listed(xs)}) : {signature}", element), *operands)

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    def _region(self, body: Callable[[], Sequence[Val] | None]) -> Sequence[Val]:
        with self.scope():
            values = body() or ()
        if values:
            self.do(f"scf.yield {_listed(values)} : {_types(values)}")
        return values

    def loop(
        self,
        bounds: tuple[Val, Val, Val],
        carried: Sequence[Val],
        body: Callable[[Val, list[Val]], Sequence[Val] | None],
    ) -> list[Val]:
        """`bounds` are start, stop and step. `body` maps the counter and the carried values to their next values."""
        counter = self.fresh(bounds[0].element)
        inner, results = ([self.fresh(*value[1:]) for value in carried] for _ in range(2))
        header = "scf.for {} = {} to {} step {}".format(counter, *bounds)
        if carried:
            pairs = _listed([f"{a} = {b}" for a, b in zip(inner, carried)])
            header = f"{_listed(results)} = {header} iter_args({pairs}) -> ({_types(carried)})"
        self.do(f"{header} : {counter.element} {{")
        self._region(lambda: body(counter, inner))
        self.do("}")
        return results

    def when(self, condition: Val | None, body: Callable[[], None]) -> None:
        """Runs `body` if `condition` holds, or always if there is none."""
        if condition is None:
            body()
            return
        self.do(f"scf.if {condition} {{")
        self._region(body)
        self.do("}")

    def either(self, condition: Val, if_true: Callable[[], Val], if_false: Callable[[], Val]) -> Val:
        return self.branch(condition, lambda: [if_true()], lambda: [if_false()])[0]

    def branch(
        self, condition: Val, if_true: Callable[[], Sequence[Val]], if_false: Callable[[], Sequence[Val]]
    ) -> list[Val]:
        header = len(self._lines)
        self.do("")
        values = self._region(if_true)
        self.do("} else {")
        self._region(if_false)
        self.do("}")
        results = [self.fresh(*value[1:]) for value in values]
        opening = f"{_listed(results)} = scf.if {condition} -> ({_types(results)})" if values else f"scf.if {condition}"
        self._lines[header] = opening + " {"
        return results

    def repeat(
        self, carried: Sequence[Val], goes_on: Callable[[list[Val]], Val], body: Callable[[list[Val]], Sequence[Val]]
    ) -> list[Val]:
        """A while loop."""
        tested, inner, results = ([self.fresh(*value[1:]) for value in carried] for _ in range(3))
        pairs, types = _listed([f"{a} = {b}" for a, b in zip(tested, carried)]), _types(carried)
        self.do(f"{_listed(results)} = scf.while ({pairs}) : ({types}) -> ({types}) {{")
        with self.scope():
            self.do(f"scf.condition({goes_on(tested)}) {_listed(tested)} : {types}")
        self.do(f"}} do {{\n^bb0({_listed([f'{value}: {value.type}' for value in inner])}):")
        self._region(lambda: body(inner))
        self.do("}")
        return results

    def both(self, *conditions: Val | None) -> Val | None:
        result = None
        for condition in filter(None, conditions):
            result = condition if result is None else self.arith("andi", result, condition)
        return result
