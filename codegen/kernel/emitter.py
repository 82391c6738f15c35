"""Evaluates a loop body's terms at the points that a schedule visits."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from fusecut.codegen.kernel import philox
from fusecut.codegen.kernel.arithmetic import Arithmetic, stored_element
from fusecut.codegen.kernel.builder import Builder, Val
from fusecut.codegen.kernel.indices import Indices, Point
from fusecut.codegen.kernel.interface import Interface, Scalar
from fusecut.codegen.kernel.memory import Memory, Tile, known_factor
from fusecut.dialects.dtypes import HALVES, KERNEL_ELEMENTS
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.loops.body import PACK, Body, Store
from fusecut.dialects.scalar import indexing, terms
from fusecut.dialects.scalar.terms import Address, Term

CHECKS = ("checked", "divisor")


class Step(NamedTuple):
    """One visit of a thread. Where `valid` is false, the point is a safe stand-in and nothing may come of it."""

    point: Point
    lanes: int = 1
    valid: Val | None = None


class Primitives:
    """What a device adds to the common code: its math, and its ways to fail and to merge a value into memory."""

    alignment = 0
    has_vector_registers = False
    arithmetic_type: type[Arithmetic]

    def __init__(self, bodies: Sequence[Body], shared: Mapping[int, int], wide: bool) -> None:
        self.builder = b = Builder()
        self.interface = Interface(b, shared)
        self.indices = Indices(b, self.interface, wide)
        self.memory = Memory(b, self.indices, self.alignment, self.has_vector_registers)
        self.arithmetic = self.arithmetic_type(b)
        accesses = [(body, access) for body in bodies for access in body.accesses]
        for body, access in sorted(accesses, key=lambda pair: pair[1].op == "load"):
            layout = body.buffers[access.data.buffer]
            assert layout is not None
            length = self.indices.subscript(layout.offset + layout.extent)
            self.interface.bind(access.data.buffer, stored_element(layout.dtype), length, access.op == "store")
        self.prepare(bodies)

    def prepare(self, bodies: Sequence[Body]) -> None:
        """Adds the device's own bindings."""

    def each_workgroup(self, workgroups: Size, body: Callable[[Size], None]) -> None:
        raise NotImplementedError

    def fail(self, error: int) -> None:
        raise NotImplementedError

    def merge(self, op: str, dtype: torch.dtype, memory: Val, first: Size, value: Val) -> None:
        raise NotImplementedError


class Emitter:
    def __init__(self, primitives: Primitives, body: Body) -> None:
        self.primitives, self.body = primitives, body
        self.builder, self.indices, self.arithmetic = primitives.builder, primitives.indices, primitives.arithmetic
        self.axes_of: dict[Term, tuple[str, ...]] = {}
        for term in body.terms:
            if term.op == "reduce":
                used = set(body.reduced if term.data.across_rows else body.kept)
            else:
                used = set(expr.symbols(term.data.offset) if isinstance(term.data, Address) else ())
                used.update(*(self.axes_of[arg] for arg in term.args))
            self.axes_of[term] = tuple(axis for axis in body.axes if axis in used)
        self.checked = set(terms.reachable(term for term in body.terms if term.op in CHECKS))
        self.precise = {store.term for store in body.stores}
        for term in reversed(body.terms):
            if term in self.precise and not (term.op == "cast" and term.dtype in HALVES):
                self.precise.update(term.args)
        self._tile: tuple[str, Tile] | None = None

    def _key(self, term: Term, point: Point) -> Hashable:
        return self, term, tuple(point[axis] for axis in self.axes_of[term])

    def bind(self, term: Term, point: Point, value: Val) -> None:
        """Gives a reduction its result."""
        self.builder.known[self._key(term, point)] = value

    def value(self, root: Term, point: Point) -> Val:
        known = self.builder.known
        values: dict[Term, Val] = {}
        stack = [root]
        while stack:
            term = stack[-1]
            if term not in values:
                key = self._key(term, point)
                if key not in known:
                    if missing := [arg for arg in term.args if arg not in values]:
                        stack += reversed(missing)
                        continue
                    known[key] = self._compute(term, point, [values[arg] for arg in term.args])
                values[term] = known[key]
            stack.pop()
        return values[root]

    def prefetch(self, roots: Iterable[Term], steps: Sequence[Step]) -> None:
        """Starts the loads that `roots` need, so that they are in flight together."""
        loads = [term for term in terms.reachable(roots) if term.op == "load" and not term.reductions]
        for step in steps:
            for load in loads:
                if not self.body.kept or not self.body.kept.keys().isdisjoint(self.axes_of[load]):
                    self.value(load, step.point)

    def offset(self, term: Term, point: Point) -> Size:
        """The position of an addressed term."""
        address, positions = term.data, dict(point)
        for name, check in zip(address.names, term.args[len(term.args) - len(address.names) :]):
            positions[name] = self.indices.named(self.value(check, point), expr.maximum(check.data.size, 2))
        return expr.substitute(address.offset, positions, self.indices.ranges)

    def _compute(self, term: Term, point: Point, args: list[Val]) -> Val:
        b, op = self.builder, term.op
        if op == "const":
            return self.arithmetic.constant(term.data, term.dtype)
        if op == "scalar":
            return self._scalar(term)
        if op == "index":
            return b.resize(self.indices.value(self.offset(term, point)), "i64")
        if op == "load":
            return self._load(term, point)
        if op == "philox":
            return self._philox(term, args, self.offset(term, point))
        if op in CHECKS:
            passes = self._passes(term, args[0])
            error = term.data.error if op == "checked" else indexing.ZERO_DIVISION
            failed = b.arith("xori", b.across_lanes(passes, partial(b.arith, "andi")), True)
            b.when(failed, partial(self.primitives.fail, error))
            return b.select(passes, args[0], 0 if op == "checked" else 1)
        if op == "cast":
            return self.arithmetic.cast(args[0], term.args[0].dtype, term.dtype)
        if op == "select":
            return b.select(*args)
        if op == "exp" and shift_of(term) is not None:
            op = "decay"
        return self.arithmetic.apply(op, term.args[0].dtype, *args, coarse=term not in self.precise)

    def _passes(self, check: Term, value: Val) -> Val:
        if check.op == "divisor":
            return self.builder.compare("ne", value, 0)
        return self.builder.compare("ult", value, self.builder.resize(self.indices.value(check.data.size), "i64"))

    def _scalar(self, term: Term) -> Val:
        b, dtype = self.builder, term.dtype
        word = self.primitives.interface.constant(Scalar(term.data, dtype.is_floating_point))
        if not dtype.is_floating_point:
            return b.resize(word, KERNEL_ELEMENTS[dtype])
        value = b.convert("arith.bitcast", word, "f64")
        if dtype != torch.float64:
            value = self.arithmetic.cast(value, torch.float64, torch.float32)
        return self.arithmetic.round_to_half(value, dtype) if dtype in HALVES else value

    def _load(self, term: Term, point: Point) -> Val:
        layout = self.body.buffers[term.data.buffer]
        assert layout is not None
        # What a check reads must be an element that eager would have checked.
        readable = layout.extent if layout.is_dense and layout.offset == 0 and term not in self.checked else 0
        tile = self._tile[1] if self._tile and self._runs_along(term, self._tile[0]) else None
        memory = self.primitives.interface.memory(term.data.buffer)
        value = self.primitives.memory.load(memory, self.offset(term, point), readable, tile)
        return self.builder.compare("ne", value, 0) if term.dtype == torch.bool else value

    def _runs_along(self, access: Term, axis: str) -> bool:
        return not access.data.names and self.body.step(access, axis) == 1

    def _philox(self, term: Term, args: list[Val], position: Size) -> Val:
        """Element i is word i % 4 of block i // 4."""
        b, indices = self.builder, self.indices
        key, base = args[:2]
        lanes = indices.lanes(position)
        first, step = indices.affine(position) or (0, 0)
        whole_blocks = step == 1 and lanes % 4 == 0 and known_factor(first) % 4 == 0
        if whole_blocks:
            number = indices.value(expr.floordiv(first, 4, indices.ranges) + indices.lane(lanes // 4))
        else:
            number = b.arith("shrui", indices.value(position), 2)
        constants = [arg.data for arg in term.args[2 : len(term.args) - len(term.data.names)]]
        counter = (philox.stream_counter if len(constants) == 1 else philox.eager_counter)(b, number, base, *constants)
        words = philox.block(b, philox.halves(b, key), counter)
        if whole_blocks:
            return b.pack([b.lane(words[lane % 4], lane // 4) for lane in range(lanes)])
        odd, upper = (b.compare("ne", b.arith("andi", indices.value(position), bit), 0) for bit in (1, 2))
        return b.select(upper, b.select(odd, words[3], words[2]), b.select(odd, words[1], words[0]))

    def _stored(self, store: Store, point: Point) -> Val:
        value = self.value(store.value, point)
        is_byte = value.element == "i1" and store.combine != PACK
        return self.builder.resize(value, "i8", signed=False) if is_byte else value

    def store(self, stores: Sequence[Store], steps: Sequence[Step]) -> None:
        """All is read before anything is written, since a buffer may be updated in place."""
        ready = [[(s, self.offset(s.term, step.point), self._stored(s, step.point)) for s in stores] for step in steps]

        def write(step: Step, writes: list[tuple[Store, Size, Val]]) -> None:
            for store, offset, value in writes:
                self._write(store, offset, self.builder.splat(value, step.lanes), step.point)

        for step, writes in zip(steps, ready) if stores else ():
            self.builder.when(step.valid, partial(write, step, writes))

    def store_tile(self, axis: str, rows: Sequence[Step]) -> None:
        """Stores at adjacent positions of `axis`. What is contiguous along it is transposed in registers."""
        crosswise = [s for s in self.body.stores if not s.combine and self._runs_along(s.term, axis)]
        for number, row in enumerate(rows):
            self._tile = axis, Tile(number, len(rows))
            for store in self.body.stores:
                self._stored(store, row.point)
        self._tile = None
        self.store([store for store in self.body.stores if store not in crosswise], rows)
        for store in crosswise:
            memory = self.primitives.interface.memory(store.term.data.buffer)
            values = [self._stored(store, row.point) for row in rows]
            self.primitives.memory.store_transposed(memory, self.offset(store.term, rows[0].point), values)

    def _write(self, store: Store, offset: Size, value: Val, point: Point) -> None:
        b, access = self.builder, self.primitives.memory
        memory = self.primitives.interface.memory(store.term.data.buffer)
        if store.combine == PACK:
            first = access.each_lane(offset, 1)[0]
            byte = b.op(f"llvm.bitcast {value} : {value.type} to i8", "i8")
            access.write(memory, expr.floordiv(first, 8, self.indices.ranges), byte)
            return
        put = partial(self.primitives.merge, store.combine, store.value.dtype) if store.combine else None
        checks = [self._passes(check, self.value(check.args[0], point)) for check in store.term.args[1:]]
        allowed = b.both(*(b.across_lanes(passes, partial(b.arith, "andi")) for passes in checks))
        b.when(allowed, partial(access.store, memory, offset, value, put))


def shift_of(exponential: Term) -> Term | None:
    """For `exp(x - m)` where `m` comes from the row's maximum of `x`: that reduction."""
    difference = exponential.args[0]
    if exponential.op != "exp" or difference.op != "sub" or len(difference.args[1].reductions) != 1:
        return None
    x, shift = difference.args
    (peak,) = shift.reductions
    only_the_peak = all(
        term.op not in ("load", "index", "scalar", "philox") for term in terms.reachable([shift], False)
    )
    return peak if peak.data == terms.Fold("max") and peak.args[0] is x and only_the_peak else None
