"""The CPU schedules. A workgroup is a task for one thread; tasks, and so results, do not depend on the thread count."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fusecut.codegen.backends.loops.rows import Pass, Row, Visit
from fusecut.codegen.backends.loops.splitting import SHARE, split
from fusecut.codegen.backends.loops.tiling import Box, boxes, crosswise_axis
from fusecut.codegen.kernel.assumptions import Assumptions, power_of_two
from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.kernel.cpu_math import CpuArithmetic
from fusecut.codegen.kernel.emitter import Emitter, Primitives, Step
from fusecut.codegen.kernel.indices import Indices, Point
from fusecut.codegen.kernel.interface import ERROR_WORD
from fusecut.codegen.kernel.stages import Piece, Stage
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.loops.body import Body, Level
from fusecut.dialects.scalar import terms
from fusecut.dialects.scalar.terms import Address, Term

LANES = 16  # a cache line of float32
COLUMN_LANES = 32
MAX_TILE_TERMS = 320
TASK_ELEMENTS = 1 << 14
# A reduction with fewer rows than this is split, to give every thread work.
ENOUGH_TASKS = 64
# Rows that a column reduction takes at a time, so that their pages stay mapped while it moves along them.
BLOCK_ROWS = 64
MAX_SHARES = 256
# With this many blocks, a task streams through a whole one, a few rows at a time, as prefetchers expect.
MIN_STREAMED_SHARES = 8
STREAMED_ROWS = 4
# A sum cascades as eager's does: runs of this many steps are summed on their own.
RUNS = (16, 256, 4096)


class CpuPrimitives(Primitives):
    arithmetic_type = CpuArithmetic
    has_vector_registers = True

    def prepare(self, bodies: Sequence[Body]) -> None:
        if any(term.op in ("checked", "divisor") for body in bodies for term in body.terms):
            self.interface.bind(ERROR_WORD, "i32", self.builder.constant(1, "index"), written=True)

    def each_workgroup(self, workgroups: Size, body: Callable[[Size], None]) -> None:
        body(self.indices.named(self.builder.hoisted("hal.interface.workgroup.id[0] : index", "index"), workgroups))

    def fail(self, error: int) -> None:
        self.memory.write(self.interface.memory(ERROR_WORD), 0, self.builder.constant(error, "i32"))

    def merge(self, op: str, dtype: torch.dtype, memory: Val, first: Size, value: Val) -> None:
        old = self.memory.read(memory, first, value.lanes, again=True)
        self.memory.write(memory, first, self.arithmetic.apply(op, dtype, old, value))


def schedule(bodies: Sequence[Body], assumptions: Assumptions) -> list[Stage]:
    body = bodies[0]
    if not body.reductions:
        return [
            Stage(bodies, 0, lambda primitives: (piece for each in bodies for piece in _pointwise(primitives, each)))
        ]
    shares = _shares(body, assumptions)
    if shares <= 1:
        return [Stage([body], 0, partial(_reduction, body))]
    first, second = split(body, shares)
    streams = body.vector_axis in body.kept and shares >= MIN_STREAMED_SHARES
    return [
        Stage([first], 0, partial(_columns if streams else _reduction, first)),
        Stage([second], 0, partial(_reduction, second)),
    ]


def _scatters(body: Body) -> bool:
    """Whether two steps may write one element, so that they must run in order."""
    return any(store.address.names for store in body.stores)


def _lanes(body: Body, axis: str, most: int) -> int:
    if body.packed_axis:
        return 8
    indirect = terms.reachable(check for store in body.stores for check in store.term.args[1:])
    if any(isinstance(term.data, Address) and axis in expr.symbols(term.data.offset) for term in indirect):
        return 1
    size = body.axes[axis]
    if not isinstance(size, int):
        return most
    lanes = min(most, power_of_two(size + 1) // 2)
    while lanes > 4 and 8 * (size % lanes) > size:  # what is left over runs one by one
        lanes //= 2
    return lanes


def _shares(body: Body, assumptions: Assumptions) -> int:
    if body.needs_whole_rows or _scatters(body):
        return 1
    if body.vector_axis in body.reduced:
        rows = assumptions.most(body.rows, ENOUGH_TASKS)
        return min(ENOUGH_TASKS // rows, assumptions.most(body.columns, 1 << 20, TASK_ELEMENTS) // TASK_ELEMENTS)
    rows = assumptions.most(body.rows, TASK_ELEMENTS, floor=256)
    block = max(BLOCK_ROWS, TASK_ELEMENTS // rows)
    return assumptions.most(body.columns, block * MAX_SHARES, floor=block) // block


def _walk(
    indices: Indices,
    box: Box,
    span: tuple[Size, Size],
    state: list[Val],
    line: Callable[[dict[str, Size], str, Size, Size, list[Val]], list[Val]],
    loop: Callable[..., list[Val]],
) -> list[Val]:
    """Visits a range of a box's units. `line` gets the outer units, the innermost axis and the range along it."""
    b = indices.builder
    *outer, (axis, count) = box.counts.items() or [("", 1)]
    start, stop = span
    if not outer:
        return line({}, axis, start, stop, state)
    lines = expr.product(size for _, size in outer)

    def each_line(number: Size, state: list[Val]) -> list[Val]:
        first: Size = 0
        last = count
        if span != (0, box.units):
            first = indices.named(b.arith("maxsi", indices.value(start - number * count), 0), count)
            last = indices.named(
                b.arith("minsi", indices.value(stop - number * count), indices.value(count)), count + 1
            )
        return line(indices.unflatten(number, dict(outer)), axis, first, last, state)

    length = expr.maximum(count, 1)  # what is left over of a run-time size may be nothing
    bounds = expr.floordiv(start, length, indices.ranges), expr.ceildiv(stop, length, indices.ranges), 1
    return loop(bounds, state, each_line, lines)


def _span(indices: Indices, number: Size, length: Size, total: Size) -> tuple[Size, Size]:
    """Part `number` of `total` units, in parts of `length`."""
    b = indices.builder
    start, stop = (b.arith("minsi", indices.value(n * length), indices.value(total)) for n in (number, number + 1))
    return indices.named(start, total + 1), indices.named(stop, total + 1)


def _visit_units(indices: Indices, box: Box, visit: Callable[[Box, Point], None], span: tuple[Size, Size]) -> None:
    def line(outer: dict[str, Size], axis: str, first: Size, last: Size, state: list[Val]) -> list[Val]:
        def step(unit: Size, state: list[Val]) -> None:
            visit(box, box.point(indices, outer | {axis: unit}))

        return indices.loop((first, last, 1), [], step, box.counts.get(axis, 1))

    _walk(indices, box, span, [], line, indices.loop)


def _tasks(
    primitives: Primitives, body: Body, work: list[tuple[Box, int, Callable[[Box, Point], None]]]
) -> Iterator[Piece]:
    """For each box: about how many elements a unit stands for, and what to do at each."""
    indices = primitives.indices

    def in_order(_: Size) -> None:
        for box, _, visit in work:
            _visit_units(indices, box, visit, (0, box.units))

    def part(box: Box, visit: Callable[[Box, Point], None], length: int, task: Size) -> None:
        _visit_units(indices, box, visit, _span(indices, task, length, box.units))

    if _scatters(body):
        yield Piece(1, in_order)
        return
    for box, elements, visit in work:
        length = max(1, TASK_ELEMENTS // max(elements, 1))
        yield Piece(expr.ceildiv(box.units, length), partial(part, box, visit, length))


def _pointwise(primitives: Primitives, body: Body) -> Iterator[Piece]:
    emitter, vector = Emitter(primitives, body), body.vector_axis
    crosswise = None if _scatters(body) else crosswise_axis(body)
    widths = {vector: _lanes(body, vector, LANES)} if vector else {}
    if crosswise:
        widths = {
            crosswise: _lanes(body, crosswise, min(LANES, power_of_two(MAX_TILE_TERMS // len(body.terms))))
        } | widths

    def visit(box: Box, point: Point) -> None:
        steps = [Step(point, box.lanes)]
        if crosswise:
            steps = [Step({**point, crosswise: point[crosswise] + k}, box.lanes) for k in range(box.widths[crosswise])]
        if crosswise and len(steps) > 1 and box.lanes > 1:
            emitter.store_tile(crosswise, steps)
        else:
            emitter.store(body.stores, steps)

    work = [(box, box.lanes * box.widths.get(crosswise or "", 1), visit) for box in boxes(body.axes, widths, vector)]
    return _tasks(primitives, body, work)  # type: ignore[arg-type]


def _reduction(body: Body, primitives: Primitives) -> Iterator[Piece]:
    emitter, vector, indices = Emitter(primitives, body), body.vector_axis, primitives.indices
    row = Row(emitter, online=False)
    widths = {vector: _lanes(body, vector, LANES if vector in body.reduced else COLUMN_LANES)} if vector else {}
    along = boxes(body.reduced, widths, vector)
    shares = body.kept.get(SHARE, 1)

    def walk(kept: Box, point: Point, each: Pass, state: list[Val], visit: Visit) -> list[Val]:
        def loop(bounds: tuple[Size, Size, int], state: list[Val], step: Any, count: Size) -> list[Val]:
            return row.loop(each, bounds, count, [run for run in RUNS if not expr.at_most(count, run)], state, step)

        def line(box: Box, outer: dict[str, Size], axis: str, first: Size, last: Size, state: list[Val]) -> list[Val]:
            def step(unit: Size, state: list[Val]) -> list[Val]:
                return visit(
                    [Step({**point, **box.point(indices, outer | {axis: unit})}, box.lanes * kept.lanes)], state
                )

            run = partial(loop, (first, last, 1), step=step, count=box.counts[axis])
            return row.afresh(each, state, run) if outer else run(state)

        for box in along:
            span: tuple[Size, Size] = 0, box.units
            if shares != 1:
                span = _span(indices, point[SHARE], expr.ceildiv(box.units, shares), box.units)
            state = _walk(indices, box, span, state, partial(line, box), loop)
        return state

    def join(reductions: Sequence[Term], values: list[Val]) -> list[Val]:
        if vector not in body.reduced:
            return values
        return [primitives.builder.across_lanes(v, partial(row.combine, term)) for term, v in zip(reductions, values)]

    def reduce_row(kept: Box, point: Point) -> None:
        row.run(point, kept.lanes * along[0].lanes, partial(walk, kept, point), join)
        emitter.store([store for store in body.stores if store.level is Level.ROW], [Step(point, kept.lanes)])

    columns = expr.example(body.columns) // expr.example(shares)
    return _tasks(
        primitives, body, [(box, box.lanes * columns, reduce_row) for box in boxes(body.kept, widths, vector)]
    )


def _columns(body: Body, primitives: Primitives) -> Iterator[Piece]:
    """A task for each share of a column reduction. Its running results stay in the workspace."""
    emitter, vector, indices = Emitter(primitives, body), body.vector_axis, primitives.indices
    row, (along,) = Row(emitter, online=False), boxes(body.reduced, {}, None)
    axes = {axis: size for axis, size in body.kept.items() if axis != SHARE}
    partials = [store for store in body.stores if store.level is Level.ROW]

    def each_vector(share: Size, visit: Callable[[Step], None]) -> None:
        for box in boxes(axes, {vector: _lanes(body, vector, LANES)} if vector else {}, vector):
            _visit_units(
                indices, box, lambda box, point: visit(Step({SHARE: share, **point}, box.lanes)), (0, box.units)
            )

    def clear(step: Step) -> None:
        for term, start in zip(body.reductions, row.start(body.reductions, step.lanes)):
            emitter.bind(term, step.point, start)
        emitter.store(partials, [step])

    def add(first: Size, count: int, step: Step) -> None:
        steps = [Step({**step.point, **along.at(indices, first + number)}, step.lanes) for number in range(count)]
        row.run(step.point, step.lanes, lambda each, state, visit: visit(steps, state), lambda _, values: values)
        emitter.store([replace(store, combine=store.value.data.op) for store in partials], [step])

    def task(share: Size) -> None:
        start, stop = _span(indices, share, expr.ceildiv(along.units, body.kept[SHARE]), along.units)
        rest = indices.named(primitives.builder.arith("remui", indices.value(stop - start), count), count)
        each_vector(share, clear)
        indices.loop(
            (start, stop - rest, count), [], lambda i, _: each_vector(share, partial(add, i, count)), along.units
        )
        indices.loop((stop - rest, stop, 1), [], lambda i, _: each_vector(share, partial(add, i, 1)), along.units)

    count = min(STREAMED_ROWS, power_of_two(MAX_TILE_TERMS // len(body.terms)))
    yield Piece(body.kept[SHARE], task)
