"""What a team does before and after it multiplies a tile.

The sums start from the summand. They are rounded as eager's result is, and then pass through shared memory a panel
at a time, so that each thread holds adjacent elements and runs the body as a loop kernel would.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, product

import torch

from fusecut.codegen.backends.loops.rows import Row
from fusecut.codegen.backends.loops.splitting import SHARE
from fusecut.codegen.backends.matmul.loads import Loads
from fusecut.codegen.backends.matmul.problem import PIECE
from fusecut.codegen.backends.matmul.schedule import CLUSTER, ROWS, Schedule, Tile
from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.kernel.cuda_threads import WARP
from fusecut.codegen.kernel.emitter import Emitter, Step
from fusecut.codegen.tiles.accumulator import Accumulators, distance_of, half_of
from fusecut.codegen.tiles.cores import PANEL_COLUMNS, TILE, WARPGROUP, TensorCores
from fusecut.codegen.tiles.staging import WARP_ROWS, Staging
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.loops.body import Body, Level
from fusecut.dialects.scalar.terms import Term


def shares(schedule: Schedule) -> Size:
    """How many partial results a reduction leaves: one for each tile of a row, or for each warp of a column."""
    down, across = schedule.grid
    if schedule.problem.reduces_rows:
        return across
    return schedule.problem.batches * down * CLUSTER * _warps(schedule)


def _warps(schedule: Schedule) -> int:
    return ROWS // (WARP_ROWS * schedule.slabs)


class Epilogue:
    """For one thread and tile. The sums leave few registers, so each phase has its own, which shares no address."""

    def __init__(self, cores: TensorCores, schedule: Schedule, body: Body, staging: Val, team: Val, tile: Tile) -> None:
        """`body` is the problem's, with its reductions split."""
        self.cores, self.schedule, self.problem, self.team = cores, schedule, schedule.problem, team
        self.builder, self.indices = cores.builder, cores.indices
        self.tile, self.number = Tile(*map(cores.opaque, tile)), cores.opaque(cores.number)
        self.shared = staging
        self.emitter, self.staging = Emitter(cores, body), Staging(cores, staging, self.number)
        self.row = Row(self.emitter, online=True)
        self.work = self.row.passes[0]
        self.partials = [store for store in body.stores if store.level is Level.ROW]
        # The threads that share a row of a panel.
        self.sharing = PANEL_COLUMNS // len(self.problem.parts) // PIECE
        # For each step of a panel: the slab, and the first of its warp's rows.
        self.rows = list(product(range(schedule.slabs), range(0, WARP_ROWS, WARP // self.sharing)))
        self.loads = Loads(cores, self.emitter, self.problem)
        self.ahead = min(max(body.tuning.epilogue_bytes_in_flight // max(4 * self.loads.words, 1), 1), len(self.rows))

    def _top(self, slab: int) -> Val:
        b = self.builder
        own = 0 if self.schedule.in_turns else b.arith("muli", self.team, self.schedule.slabs * TILE)
        return b.arith("addi", b.arith("addi", self.tile.row, own), slab * TILE)

    def _warp_top(self, slab: int) -> Val:
        b = self.builder
        warp = b.arith("divui", b.arith("remui", self.number, WARPGROUP), WARP)
        return b.arith("addi", self._top(slab), b.arith("muli", warp, WARP_ROWS))

    def _inside(self, word: Val, limit: Size, multiple: int) -> tuple[Size, Val | None]:
        """A position that is safe to read, and whether it is `word`, which is below the next multiple for sure."""
        if expr.mod(limit, multiple) == 0:
            return self.indices.named(word, limit), None
        return self.indices.clamped(self.cores.position(word), limit)

    def _row_at(self, row: Val) -> tuple[dict[str, Size], Val | None]:
        problem = self.problem
        position, valid = self._inside(row, problem.rows, ROWS * CLUSTER)
        if problem.ends is not None:
            position = self.indices.clamped(self.cores.position(row), problem.rows)[0]
            valid = self.builder.compare("slt", row, self.tile.end)
        if problem.batches != 1:
            position += self.indices.named(self.tile.batch, problem.batches) * problem.rows
        return self.indices.unflatten(position, problem.row_axes), valid

    def _piece_at(self, piece: Val | int) -> tuple[dict[str, Size], Val | None]:
        """The first position of one of a tile's pieces."""
        b, (*outer, inner) = self.builder, self.problem.column_axes
        counts = self.problem.column_axes | {inner: expr.floordiv(self.problem.column_axes[inner], PIECE)}
        number = b.arith("addi", b.arith("divui", self.tile.column, PIECE), piece)
        position, valid = self._inside(number, expr.product(counts.values()), self.schedule.width // PIECE)
        point = self.indices.unflatten(position, counts)
        return {axis: point[axis] for axis in outer} | {inner: PIECE * point[inner]}, valid

    def begin(self) -> list[list[Val]]:
        b, cores, problem, summand = self.builder, self.cores, self.problem, self.problem.summand
        count = self.schedule.columns // 2
        if summand is None:
            return [[b.constant(0, "f32")] * count] * self.schedule.slabs

        def pair(accumulators: Accumulators, element: int) -> list[Val]:
            row = self._inside(accumulators.rows[half_of(element)], problem.rows, ROWS * CLUSTER)[0]
            piece = b.arith("divui", self.schedule.column_at(cores, self.tile, distance_of(element)), PIECE)
            column = (
                PIECE * self._inside(piece, expr.floordiv(problem.columns, PIECE), self.schedule.columns // PIECE)[0]
            )
            column += 2 * self.indices.named(b.arith("andi", accumulators.lane, 3), 4) + self.indices.lane(2)
            offset = summand.offset + expr.dot((cores.position(self.tile.batch), row, column), summand.strides)
            loaded = cores.memory.load(cores.interface.memory(summand.buffer), offset)
            wide = cores.arithmetic.cast(loaded, problem.dtype, torch.float32)
            return [b.lane(wide, lane) for lane in (0, 1)]

        slabs = (Accumulators(cores, self._top(slab), WARPGROUP) for slab in range(self.schedule.slabs))
        return [[value for element in range(0, count, 2) for value in pair(each, element)] for each in slabs]

    def load_early(self) -> list[Val]:
        """Starts the first steps' loads before the tile is multiplied, if the sums leave registers for them."""
        held = self.schedule.slabs * self.schedule.columns // 2 + self.ahead * self.loads.words
        return self._first_loads() if held <= self.problem.body.tuning.max_held_registers else []

    def _first_loads(self) -> list[Val]:
        steps = self._steps(*self._column(self.cores.word(0)))[: self.ahead] if self.loads.words else []
        return [word for step in steps for word in self.loads.start(step)]

    def finish(self, sums: Sequence[Sequence[Val]], loaded: Sequence[Val]) -> None:
        loaded = loaded or self._first_loads()
        self._run([list(map(self.cores.pack, slab[::2], slab[1::2])) for slab in sums], loaded)

    def _run(self, words: Sequence[Sequence[Val]], loaded: Sequence[Val]) -> None:
        b, cores, reductions = self.builder, self.cores, self.work.reductions
        running = self.row.start(reductions, 1) * len(self.rows) if self.problem.reduces_rows else []
        bounds = cores.word(0), cores.word(self.schedule.columns // PANEL_COLUMNS), cores.word(1)
        running = b.loop(bounds, [*loaded, *running], partial(self._panel, words))[len(loaded) :]
        for number, (slab, first) in enumerate(self.rows if running else ()):
            point, valid = self._row_at(b.arith("addi", self._warp_top(slab), self._own_row(first)))
            state = running[number * len(reductions) :][: len(reductions)]
            self._leave(point | {SHARE: cores.position(self.tile.across)}, valid, state, 1, self.sharing)

    def _own_row(self, first: int) -> Val:
        return self.builder.arith("addi", self.builder.arith("divui", self.staging.lane, self.sharing), first)

    def _stage(self, words: Sequence[Val], panel: Val) -> None:
        """A staged panel has an equal share of each part, side by side."""
        b, parts = self.builder, len(self.problem.parts)
        width = PANEL_COLUMNS // parts
        self.cores.meet_warp()
        for number in range(self.schedule.columns // PANEL_COLUMNS):
            positions = range(number * width, (number + 1) * width, PIECE)
            places = [self.schedule.place_of(part, position) for part in range(parts) for position in positions]
            pieces = [words[place // PIECE * 2 :][:2] for place in places]
            b.when(b.compare("eq", panel, number), partial(self.staging.write, pieces))
        self.cores.meet_warp()

    def _column(self, panel: Val) -> tuple[dict[str, Size], Val | None]:
        """This thread's piece of a panel's rows."""
        b, own = self.builder, self.builder.arith("remui", self.staging.lane, self.sharing)
        column, has_column = self._piece_at(b.arith("addi", b.arith("muli", panel, self.sharing), own))
        column[list(column)[-1]] += self.indices.lane(PIECE)
        return column, has_column

    def _steps(self, column: dict[str, Size], has_column: Val | None) -> list[Step]:
        b = self.builder
        places = (self._row_at(b.arith("addi", self._warp_top(slab), self._own_row(row))) for slab, row in self.rows)
        return [Step(at | column, PIECE, b.both(has_row, has_column)) for at, has_row in places]

    def _panel(self, words: Sequence[Sequence[Val]], panel: Val, carried: list[Val]) -> list[Val]:
        """It carries the words that are under way for its first steps, and then the running results of its rows."""
        b, emitter, loads, count = self.builder, self.emitter, self.loads, len(self.work.reductions)
        own, (column, has_column) = b.arith("remui", self.staging.lane, self.sharing), self._column(panel)
        loaded, running = carried[: self.ahead * loads.words], carried[self.ahead * loads.words :]
        state, after, steps = self.row.start(self.work.reductions, PIECE), list[Val](), self._steps(column, has_column)
        last = self.schedule.columns // PANEL_COLUMNS - 1
        following = self._steps(*self._column(b.arith("minui", b.arith("addi", panel, 1), last))) if loaded else steps
        later = [*((x, None) for x in steps), *((x, b.compare("ult", panel, last)) for x in following)][self.ahead :]
        for (slab, first), step, (wanted, is_needed) in zip(self.rows, steps, later):
            if not first:
                self._stage(words[slab], panel)
            for part, term in enumerate(self.problem.parts):
                piece = self.staging.read(self._own_row(first), b.arith("addi", own, part * self.sharing))
                emitter.bind(term, step.point, piece)
            loads.bind(step, used := loaded[: loads.words])
            if running:
                after += self.row.visit(self.work, [step], running[len(after) :][:count])
            else:
                state = self.row.visit(self.work, [step], state)
            loaded = loaded[loads.words :] + loads.start(wanted, is_needed, used)
        if count and not running:
            warps = _warps(self.schedule)
            warp = self.cores.position(b.arith("remui", b.arith("divui", self.number, WARP), warps))
            point = column | {SHARE: self.cores.position(self.tile.down) * warps + warp}
            self._leave(point, has_column, state, self.sharing, WARP // self.sharing)
        return loaded + after

    def _leave(self, point: dict[str, Size], valid: Val | None, state: list[Val], stride: int, count: int) -> None:
        """Joins the running results of `count` threads that lie `stride` apart, and has the first write them."""
        b = self.builder

        def join(reductions: Sequence[Term], values: list[Val]) -> list[Val]:
            return self.cores.join(
                values, [partial(self.row.combine, term) for term in reductions], stride, count, WARP
            )

        self.row.bind(self.work, point, state, join, is_partial=True)
        is_first = b.compare("eq", b.arith("remui", b.arith("divui", self.staging.lane, stride), count), 0)
        self.emitter.store(self.partials, [Step(point, state[0].lanes, b.both(valid, is_first))])


class Stretches(Epilogue):
    """A tile gets the epilogue of the stretch of columns in which it lies."""

    def _run(self, words: Sequence[Sequence[Val]], loaded: Sequence[Val]) -> None:
        b, column, stretches = self.builder, self.tile.column, self.problem.stretches

        def run_stretch(start: int) -> None:
            problem = stretches[start]
            tile = self.tile._replace(column=b.arith("divui", b.arith("subi", column, start), len(problem.parts)))
            schedule = replace(self.schedule, problem=problem)
            own = Epilogue(self.cores, schedule, problem.body, self.shared, self.team, tile)
            own._run(words, own._first_loads())

        for start, stop in pairwise([*stretches, expr.example(self.problem.columns)]):
            b.when(b.compare("ult", b.arith("subi", column, start), stop - start), partial(run_stretch, start))
