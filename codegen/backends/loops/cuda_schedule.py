"""The CUDA schedules: pointwise, transposing, reducing along rows or columns, and both at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from fusecut.codegen.backends.loops import cuda_shapes
from fusecut.codegen.backends.loops.cuda_shapes import THREADS, Teams
from fusecut.codegen.backends.loops.rows import Pass, Row, Visit
from fusecut.codegen.backends.loops.splitting import SHARE, split
from fusecut.codegen.backends.loops.tiling import Box, boxes, crosswise_axis
from fusecut.codegen.kernel.assumptions import Assumptions, power_of_two
from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.kernel.cuda_threads import WARP, CudaPrimitives
from fusecut.codegen.kernel.emitter import Emitter, Step
from fusecut.codegen.kernel.indices import Point
from fusecut.codegen.kernel.stages import Piece, Stage
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.loops.body import Body, Level
from fusecut.dialects.scalar.terms import Term

MIN_CHUNKS_IN_A_LINE = 4
# A float32 sum takes at most this many steps in a row before it joins an outer sum.
MAX_RUN = 512
# Each use of these is hundreds of instructions long.
_LONG = ("sin", "cos", "tan")


def schedule(bodies: Sequence[Body], assumptions: Assumptions) -> list[Stage]:
    body = bodies[0]
    if not body.reductions:
        return [Stage(bodies, THREADS, lambda primitives: (p for b in bodies for p in _pointwise(primitives, b)))]
    # The parts of a bundle share each launch that has the same place in their order and the same threads.
    launches: dict[tuple[int, int], list[Stage]] = {}
    buffers = body.buffers
    for each in bodies:
        stages = _reduction_stages(replace(each, buffers=buffers), assumptions)
        buffers = stages[0].bodies[0].buffers
        for number, stage in enumerate(stages):
            launches.setdefault((number, stage.threads), []).append(stage)
    return [_joined(launches[key]) for key in sorted(launches)]


def _joined(stages: Sequence[Stage]) -> Stage:
    bodies = [body for stage in stages for body in stage.bodies]
    return Stage(bodies, stages[0].threads, lambda primitives: (p for each in stages for p in each.pieces(primitives)))


def _reduction_stages(body: Body, assumptions: Assumptions) -> list[Stage]:
    teams = cuda_shapes.teams_for(body, assumptions, may_split=True)
    if teams.shares == 1 and not body.crosses_rows:
        return [_reduction_stage(body, teams, assumptions)]
    first, *finishing = split(body, teams.shares)
    stages = [
        _reduction_stage(each, cuda_shapes.teams_for(each, assumptions, False), assumptions) for each in finishing
    ]
    return [_reduction_stage(first, teams, assumptions), *stages]


def _pointwise(primitives: CudaPrimitives, body: Body) -> Iterator[Piece]:
    emitter, vector, crosswise = Emitter(primitives, body), body.vector_axis, crosswise_axis(body)
    threads = body.processor.multiprocessors * cuda_shapes.THREADS_PER_MULTIPROCESSOR
    if expr.example(body.rows) <= threads and any(term.op in _LONG for term in body.terms) and not body.packed_axis:
        vector = crosswise = None  # there is a thread for each element, and a few threads would wait for their code
    widths = {vector: cuda_shapes.lanes_along(body, vector)} if vector else {}
    if vector and crosswise:
        rows = min(
            max(cuda_shapes.lanes_along(body, crosswise), 4),
            power_of_two(body.tuning.max_tile_terms // len(body.terms)),
        )
        widths = {crosswise: rows, vector: max(widths[vector], 4)}
    for box in boxes(body.axes, widths, vector):
        if crosswise and box.widths[crosswise] > 1 and box.lanes > 1:
            yield _tiles(primitives, emitter, box)
        else:
            busy = expr.example(box.units) >= threads
            steps = max(1, cuda_shapes.widest(body) // box.lanes) if busy and not crosswise else 1
            yield _elements(primitives, emitter, box, steps)


def _elements(primitives: CudaPrimitives, emitter: Emitter, box: Box, count: int) -> Piece:
    """Each thread takes `count` units. Long lines get workgroups of their own, so its units share their row."""
    indices, chunk = primitives.indices, THREADS * count
    counts = list(box.counts.items())
    inner = dict(counts[-1:] if count > 1 and expr.example(counts[-1][1]) >= MIN_CHUNKS_IN_A_LINE * chunk else counts)
    length = expr.product(inner.values())
    grid = {axis: size for axis, size in counts if axis not in inner} | {"chunk": expr.ceildiv(length, chunk)}

    def emit(workgroup: Size) -> None:
        outer = indices.unflatten(workgroup, grid)
        first = outer.pop("chunk") * chunk + primitives.thread(THREADS)

        def visit(is_whole: bool) -> None:
            steps: list[Step] = []
            for position in (first + number * THREADS for number in range(count)):
                unit, valid = (position, None) if is_whole else indices.clamped(position, length)
                point = box.point(indices, outer | indices.unflatten(unit, inner))
                rest = [
                    (axis, row)
                    for axis, rows in box.widths.items()
                    if axis != box.vector_axis
                    for row in range(1, rows)
                ]
                steps.append(Step(point, box.lanes, valid))
                steps.extend(Step(point | {axis: point[axis] + row}, box.lanes, valid) for axis, row in rest)
            emitter.store(emitter.body.stores, steps)

        last = first + (count - 1) * THREADS
        if count == 1 or expr.at_most(last + 1, length, indices.ranges):
            visit(is_whole=False)
        else:  # most threads need no bounds
            is_whole = indices.below(last, length)
            primitives.builder.when(is_whole, partial(visit, True))
            primitives.builder.when(primitives.builder.arith("xori", is_whole, True), partial(visit, False))

    return Piece(expr.product(grid.values()), emit)


def _tiles(primitives: CudaPrimitives, emitter: Emitter, box: Box) -> Piece:
    """Each thread transposes a small tile in registers. A warp's tiles lie 8 by 4, so both sides fill sectors."""
    indices = primitives.indices
    *_, crosswise, vector = box.counts
    across = min(8, power_of_two(expr.example(box.counts[vector])))
    down = min(THREADS // across, power_of_two(expr.example(box.counts[crosswise])))
    shape = {crosswise: down, vector: THREADS // down}
    grid = {axis: expr.ceildiv(count, shape.get(axis, 1)) for axis, count in box.counts.items()}

    def emit(workgroup: Size) -> None:
        units = indices.unflatten(workgroup, grid)
        inner = indices.unflatten(primitives.thread(THREADS), shape)
        units |= {axis: units[axis] * shape[axis] + inner[axis] for axis in shape}
        point = box.point(indices, units)
        rows = [Step(point | {crosswise: point[crosswise] + row}, box.lanes) for row in range(box.widths[crosswise])]
        inside = primitives.builder.both(*(indices.below(units[axis], box.counts[axis]) for axis in shape))
        primitives.builder.when(inside, partial(emitter.store_tile, crosswise, rows))

    return Piece(expr.product(grid.values()), emit)


def _reduction_stage(body: Body, teams: Teams, assumptions: Assumptions) -> Stage:
    def pieces(primitives: CudaPrimitives) -> Iterator[Piece]:
        widths = {body.vector_axis: teams.lanes} if body.vector_axis else {}
        along = boxes(body.reduced, widths, body.vector_axis)
        rows = {axis: size for axis, size in body.kept.items() if axis not in body.segments}
        for box in boxes(rows, widths, body.vector_axis):
            reduction = _Reduction(primitives, body, teams, box, along, assumptions)
            if body.crosses_rows:
                yield Piece(teams.shares * expr.product(body.segment_axes.values()), reduction.emit_crossing)
            else:
                yield Piece(expr.ceildiv(box.units, teams.teams), reduction.emit)

    return Stage([body], teams.threads, pieces)


class _Reduction:
    def __init__(
        self, primitives: CudaPrimitives, body: Body, teams: Teams, box: Box, along: list[Box], assumptions: Assumptions
    ) -> None:
        self.primitives, self.body, self.teams, self.box, self.along = primitives, body, teams, box, along
        self.indices, self.builder, self.assumptions = primitives.indices, primitives.builder, assumptions
        self.emitter = Emitter(primitives, body)
        self.row = Row(self.emitter, online=not teams.in_registers)
        # Neighbouring threads must touch neighbouring memory.
        self.along_rows = body.vector_axis in body.reduced

    def position(self) -> tuple[Size, Size]:
        """The thread's team, and its number within it."""
        sizes: dict[str, Size] = {"team": self.teams.teams, "member": self.teams.members}
        order = sizes if self.along_rows else dict(reversed(sizes.items()))
        found = self.indices.unflatten(self.primitives.thread(self.teams.threads), order)
        return found["team"], found["member"]

    def join(self, reductions: Sequence[Term], values: list[Val], members: bool = True) -> list[Val]:
        teams = self.teams
        count, other = (teams.members, teams.teams) if members else (teams.teams, teams.members)
        combines = [partial(self.row.combine, term) for term in reductions]
        return self.primitives.join(values, combines, 1 if members == self.along_rows else other, count, teams.threads)

    def steps(self, member: Size) -> list[Step]:
        """The thread's share of a row that stays in registers."""
        steps = []
        for box in self.along:
            if not expr.at_most(1, box.units) and self.assumptions.is_zero(box.units):
                continue  # it has no element that could stand in
            for first in range(0, self.assumptions.most(box.units, 1 << 24, floor=8), self.teams.members):
                unit, valid = self.indices.clamped(first + member, box.units)
                steps.append(Step(box.at(self.indices, unit), box.lanes, valid))
        return steps

    def reduce_row(self, number: Size, member: Size, held: Sequence[Step], segment: Point) -> list[Step]:
        """Takes the row's number within its segment, and where that is."""
        unit, valid = self.indices.clamped(number, self.box.units)
        point = dict(segment) | self.box.at(self.indices, unit)
        steps = [Step(point | dict(s.point), s.lanes * self.box.lanes, self.builder.both(valid, s.valid)) for s in held]
        walk: Callable[[Pass, list[Val], Visit], list[Val]] = partial(self.walk, point, member, valid)
        if self.teams.in_registers:
            full = [store.term for store in self.body.stores if store.level is Level.ALL]
            self.emitter.prefetch([*self.body.reductions, *full], steps)
            walk = lambda each, state, visit: visit(steps, state)  # noqa: E731
        self.row.run(point, self.box.lanes, walk, self.join)
        writes = self.builder.both(valid, self.indices.below(member, 1) if self.teams.members > 1 else None)
        stores = [store for store in self.body.stores if store.level is Level.ROW]
        self.builder.when(writes, partial(self.emitter.store, stores, [Step(point, self.box.lanes)]))
        return steps

    def emit(self, workgroup: Size) -> None:
        team, member = self.position()
        held = self.steps(member) if self.teams.in_registers else []
        self.reduce_row(workgroup * self.teams.teams + team, member, held, {})

    def turn(self, point: Point) -> Size:
        """Where to start on a misaligned row, wrapping at its end, so that a warp stores whole sectors."""
        body = self.body
        stores = [store.term for store in body.stores if store.level is Level.ALL and not store.address.names]
        if not (stores and self.along_rows and self.teams.lanes == 1 and len(body.reduced) == 1):
            return 0
        (axis,), store = body.reduced, max(stores, key=body.traffic)
        if body.step(store, axis) != 1 or not expr.at_most(WARP, body.columns):
            return 0
        start = self.indices.value(self.emitter.offset(store, {**point, axis: 0}))
        return self.indices.named(self.builder.arith("andi", self.builder.arith("subi", 0, start), WARP - 1), WARP)

    def walk(
        self, point: Point, member: Size, valid: Val | None, each: Pass, state: list[Val], visit: Visit
    ) -> list[Val]:
        indices, teams = self.indices, self.teams
        first = member + (point[SHARE] * teams.members if SHARE in self.body.kept else 0)
        stride, turn = teams.members * teams.shares, self.turn(point)

        def trip(box: Box, count: int, unit: Size, state: list[Val]) -> list[Val]:
            units = [unit + turn + number * stride for number in range(count)]
            if count == 1 and turn != 0:
                units = [expr.mod(units[0], box.units, indices.ranges)]
            points = (dict(point) | box.at(indices, each) for each in units)
            steps = [Step(at, box.lanes * self.box.lanes) for at in points]
            self.emitter.prefetch([*each.reductions, *(store.term for store in each.stores)], steps)
            return visit(steps, state)

        for box in self.along:
            unrolled = (
                expr.floordiv(box.units - (0 if turn == 0 else WARP), stride * teams.unroll) * stride * teams.unroll
            )
            for start, stop, count in ((0, unrolled, teams.unroll), (unrolled, box.units, 1)):
                if start != stop:
                    end = indices.named(self.builder.select(valid, indices.value(stop), 0), stop + 1) if valid else stop
                    trips = self.assumptions.most(stop - start, 1 << 30, floor=1 << 16) // (stride * count)
                    bounds, runs = (start + first, end, stride * count), [MAX_RUN] * (trips > MAX_RUN)
                    state = self.row.loop(each, bounds, stop, runs, state, partial(trip, box, count))
        return state

    def emit_crossing(self, workgroup: Size) -> None:
        """Each team takes many rows in turn, and keeps the running results of its columns in registers."""
        team, member = self.position()
        held, emitter = self.steps(member), self.emitter
        cells = [(term, k) for term in self.body.reductions if term.data.across_rows for k in range(len(held))]
        segment = self.indices.unflatten(workgroup, self.body.segment_axes | {SHARE: self.teams.shares})
        share = segment.pop(SHARE)

        def next_rows(group: Size, state: list[Val]) -> list[Val]:
            steps = self.reduce_row(group * self.teams.teams + team, member, held, segment)
            return [
                self.row.fold(term, running, [emitter.value(term.args[0], steps[k].point)], [steps[k]])
                for (term, k), running in zip(cells, state)
            ]

        start = [self.row.start([term], held[k].lanes)[0] for term, k in cells]
        groups = expr.ceildiv(self.box.units, self.teams.teams)
        totals = self.indices.loop((share, groups, self.teams.shares), start, next_rows)
        for (term, k), total in zip(cells, self.join([term for term, _ in cells], totals, members=False)):
            emitter.bind(term, held[k].point, total)
        writes = self.indices.below(team, 1) if self.teams.teams > 1 else None
        steps = [Step({SHARE: workgroup, **s.point}, s.lanes, self.builder.both(writes, s.valid)) for s in held]
        emitter.store([store for store in self.body.stores if store.level is Level.COLUMN], steps)
