"""The main loop. Thread blocks stay for all their tiles: one warp loads the factors, and two teams multiply them.

A ring of stages in shared memory lies between them. Each stage has a barrier that says when it is full, and one that
says when the teams of all the cluster's thread blocks have read it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from fusecut.codegen.backends.matmul.epilogue import Epilogue
from fusecut.codegen.backends.matmul.order import order_of
from fusecut.codegen.backends.matmul.problem import PIECE, Operand, Problem, picked_by
from fusecut.codegen.backends.matmul.schedule import BARRIER_BYTES, CLUSTER, ROWS, TEAMS, Schedule, Tile
from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.kernel.cuda_math import CudaArithmetic
from fusecut.codegen.kernel.cuda_threads import WARP
from fusecut.codegen.kernel.emitter import Emitter
from fusecut.codegen.tiles.cores import (
    PANEL_BYTES,
    PANEL_COLUMNS,
    ROW_BYTES,
    TILE,
    TILE_ALIGNMENT,
    WARPGROUP,
    TensorCores,
)
from fusecut.codegen.tiles.staging import STAGING_BYTES
from fusecut.codegen.tiles.tma import MAP_BYTES, Tma

# The terms of the sum in a stage.
DEPTH = PANEL_COLUMNS
# A multiprocessor has 512 for each thread of a warpgroup.
_TEAM_REGISTERS, _LOADER_REGISTERS = 232, 40
_GATHERED_AT_ONCE = WARPGROUP // PIECE


class _ExactTma(Tma):
    # An epilogue gives the bits that a loop kernel would.
    arithmetic_type = CudaArithmetic


class Pipeline:
    cores_type = _ExactTma
    threads = (TEAMS + 1) * WARPGROUP

    def __init__(self, cores: Tma, schedule: Schedule, maps: int) -> None:
        """`maps` is the buffer for the tensor maps of all thread blocks."""
        self.cores, self.builder, self.schedule, self.maps = cores, cores.builder, schedule, maps
        self.pairs, b = schedule.problem.pairs, cores.builder
        self.base = cores.shared_base(schedule.shared_bytes - TILE_ALIGNMENT)
        self.staging = b.arith("addi", self.base, schedule.stages * schedule.stage_bytes)
        self.team = cores.warpgroup()
        self.steps, self.gathers = schedule.steps, schedule.problem.gather is not None

    def run(self, block: Val, ends: Callable[[Tile], Epilogue]) -> None:
        b, cores, schedule = self.builder, self.cores, self.schedule
        order = order_of(cores, schedule, block)
        self.block, self.rank, self.member = block, order.rank, b.arith("remui", cores.number, WARPGROUP)

        def each_tile(first: Val, step: int, visit: Callable[[Tile, Val], None]) -> None:
            order.each_tile(
                first, step, lambda tile, turn: visit(tile, b.arith("muli", turn, cores.word(sum(self.steps))))
            )

        def as_team() -> list[Val]:
            cores.set_registers(_TEAM_REGISTERS, more=True)
            if schedule.in_turns:
                b.when(b.compare("eq", self.team, TEAMS - 1), self._pass_turn)
            first, step = (self.team, TEAMS) if schedule.in_turns else (cores.word(0), 1)
            each_tile(first, step, partial(self._take, ends))
            return []

        def as_loader() -> list[Val]:
            cores.set_registers(_LOADER_REGISTERS, more=False)
            loads = None if self.gathers else b.compare("eq", self.member, 0)
            b.when(loads, lambda: each_tile(cores.word(0), 1, self._load))
            return []

        b.when(b.compare("eq", cores.number, 0), self._make_barriers)
        b.when(b.compare("eq", b.arith("divui", cores.number, WARP), TEAMS * WARPGROUP // WARP), self._make_maps)
        cores.meet_cluster()
        b.branch(b.compare("ult", self.team, TEAMS), as_team, as_loader)
        cores.meet_cluster()  # a thread block must outlive its neighbour's arrivals at its barriers

    def _full(self, count: Val) -> Val:
        """The barrier for the stage of a step, counted over all tiles. The one for its readers lies 8 bytes on."""
        b, first = self.builder, self.builder.arith("addi", self.staging, TEAMS * STAGING_BYTES)
        return b.arith("addi", first, b.arith("muli", b.arith("remui", count, self.schedule.stages), BARRIER_BYTES))

    def _empty(self, count: Val) -> Val:
        return self.builder.arith("addi", self._full(count), 8)

    def _stage(self, count: Val) -> Val:
        b, schedule = self.builder, self.schedule
        return b.arith(
            "addi", self.base, b.arith("muli", b.arith("remui", count, schedule.stages), schedule.stage_bytes)
        )

    def _round(self, count: Val) -> Val:
        return self.builder.arith("divui", count, self.schedule.stages)

    def _make_barriers(self) -> None:
        readers = CLUSTER * (1 if self.schedule.in_turns else TEAMS)
        counts = map(self.cores.word, range(self.schedule.stages))
        writers = 1 + WARPGROUP * self.gathers
        self.cores.make_barriers([x for n in counts for x in ((self._full(n), writers), (self._empty(n), readers))])

    def _map(self, pair: int, side: int) -> Val:
        number = (self.cores.position(self.block) * len(self.pairs) + pair) * 2 + side
        return self.cores.address(self.maps, number * MAP_BYTES)

    def _make_maps(self) -> None:
        """Each thread block of a cluster loads half of the right factor's tile for both."""
        made = []
        for number, pair in enumerate(self.pairs):
            boxes = (ROWS, DEPTH), (self.schedule.columns // CLUSTER, DEPTH // CLUSTER)
            for side, (factor, box) in enumerate(zip(pair, boxes)):
                order = _order(factor)
                sizes, strides = ([each[dim] for dim in order] for each in (factor.sizes, factor.strides))
                if strides[2] == 0:  # one matrix serves all batches
                    sizes[2], strides[2] = 1, strides[1]
                start = self.cores.address(factor.buffer, factor.offset)
                made.append((self._map(number, side), start, sizes, strides[1:], box[factor.is_transposed]))
        self.cores.make_maps(self.staging, made[self.gathers :])

    def _load(self, tile: Tile, first: Val) -> None:
        b, cores, schedule = self.builder, self.cores, self.schedule

        def copy(pair: int, side: int, count: Val, offset: Val | int, across: Val, depth: Val) -> None:
            factor = self.pairs[pair][side]
            index = (tile.batch if factor.strides[0] != 0 else cores.word(0), across, depth)
            to = b.arith("addi", b.arith("addi", self._stage(count), side * ROWS * ROW_BYTES), offset)
            at = [index[dim] for dim in _order(factor)]
            cores.copy_box(to, self._map(pair, side), at, self._full(count), CLUSTER if side else 1)

        def copy_boxes(pair: int, count: Val, depth: Val) -> None:
            left, right = self.pairs[pair]
            cores.expect(self._full(count), schedule.stage_bytes - self.gathers * ROWS * ROW_BYTES)
            for row in () if self.gathers else range(0, ROWS, TILE if left.is_transposed else ROWS):
                copy(pair, 0, count, row * ROW_BYTES, b.arith("addi", tile.row, row), depth)
            if right.is_transposed:
                own = b.arith("muli", self.rank, DEPTH // CLUSTER)
                for place in range(0, schedule.columns, PANEL_COLUMNS):
                    offset = b.arith("muli", b.arith("addi", own, place), ROW_BYTES)
                    copy(pair, 1, count, offset, schedule.column_at(cores, tile, place), b.arith("addi", depth, own))
            else:
                half = schedule.columns // CLUSTER
                column = b.select(
                    b.compare("eq", self.rank, 0), *(schedule.column_at(cores, tile, n) for n in (0, half))
                )
                copy(pair, 1, count, b.arith("muli", self.rank, half * ROW_BYTES), column, depth)

        def step(pair: int, first: Val, number: Val, _: list[Val]) -> None:
            count, before = b.arith("addi", first, number), b.arith("muli", tile.share, cores.word(self.steps[pair]))
            depth = b.arith("muli", b.arith("addi", before, number), DEPTH)
            cores.wait(self._empty(count), b.arith("addi", self._round(count), 1))
            b.when(b.compare("eq", self.member, 0) if starts else None, partial(copy_boxes, pair, count, depth))
            if starts:
                self._copy_rows(starts, count, depth)

        own = (b.arith("addi", tile.row, self._gathered_row(row)) for row in range(0, ROWS, _GATHERED_AT_ONCE))
        starts = [start_of_row(cores, schedule.problem, row) for row in own] if self.gathers else []
        for pair, steps in enumerate(self.steps):
            b.loop((cores.word(0), cores.word(steps), cores.word(1)), [], partial(step, pair, first))
            first = b.arith("addi", first, cores.word(steps))

    def _gathered_row(self, first: int) -> Val:
        return self.builder.arith("addi", self.builder.arith("divui", self.member, PIECE), first)

    def _copy_rows(self, starts: Sequence[Val], count: Val, depth: Val) -> None:
        """The copy engine picks no rows, so eight of the loader's threads copy each, in its swizzle."""
        b, cores, left = self.builder, self.cores, self.pairs[0][0]
        piece, row = b.arith("remui", self.member, PIECE), self._gathered_row(0)
        swizzled = b.arith("muli", b.arith("andi", b.arith("xori", piece, row), 7), 16)
        to = b.arith("addi", self._stage(count), b.arith("addi", b.arith("muli", row, ROW_BYTES), swizzled))
        column = b.arith("addi", depth, b.arith("muli", piece, PIECE))
        is_inside = b.compare("slt", column, cores.word(left.depth))
        for number, start in enumerate(starts):
            place = b.arith("addi", to, number * _GATHERED_AT_ONCE * ROW_BYTES)
            valid = b.both(is_inside, b.compare("sge", start, 0))
            cores.copy(place, left.buffer, cores.position(start) + cores.position(column), 16, valid)
        cores.arrive_after_copies(self._full(count))

    def _pass_turn(self) -> None:
        self.cores.meet_team(self.builder.arith("subi", TEAMS, self.team), TEAMS * WARPGROUP, waits=False)

    def _release(self, count: Val) -> None:
        b = self.builder
        b.when(b.compare("ult", self.member, CLUSTER), lambda: self.cores.arrive(self._empty(count), self.member))

    def _take(self, ends: Callable[[Tile], Epilogue], tile: Tile, first: Val) -> None:
        b, cores, schedule = self.builder, self.cores, self.schedule
        own = 0 if schedule.in_turns else b.arith("muli", self.team, schedule.slabs * PANEL_BYTES)

        def step(pair: int, count: Val, sums: list[Val]) -> list[Val]:
            cores.wait(self._full(count), self._round(count))
            if self.gathers:
                cores.show_copies()
            left, right = (b.arith("addi", self._stage(count), offset) for offset in (own, ROWS * ROW_BYTES))
            sums = cores.start_dots(
                sums, schedule.slabs, left, right, [each.is_transposed for each in self.pairs[pair]]
            )
            cores.await_dots(1)
            if count is not first:
                self._release(b.arith("subi", count, 1))
            return sums

        sums, stop = [value for slab in ends(tile).begin() for value in slab], first
        loaded = ends(tile).load_early()
        if schedule.in_turns:
            cores.meet_team(b.arith("addi", self.team, 1), TEAMS * WARPGROUP, waits=True)
        sums = step(0, first, sums)  # inside the loop, the sums' first values would make the assembler serialize it
        for pair, steps in enumerate(self.steps):
            start, stop = b.arith("addi", stop, int(not pair)), b.arith("addi", stop, cores.word(steps))
            sums = b.loop((start, stop, cores.word(1)), sums, partial(step, pair))
        if schedule.in_turns:
            self._pass_turn()
        sums, count = cores.await_dots(0, sums), schedule.columns // 2
        self._release(b.arith("subi", stop, 1))
        ends(tile).finish([sums[start : start + count] for start in range(0, len(sums), count)], loaded)


def start_of_row(cores: TensorCores, problem: Problem, row: Val) -> Val:
    """Where a row of a gathered left factor lies, or -1 if it is zeros. Past the last row, it is the last one's."""
    assert problem.gather
    *outer, column = problem.gather.axes
    position = cores.indices.clamped(cores.position(row), problem.rows)[0]
    point = cores.indices.unflatten(position, {axis: problem.gather.axes[axis] for axis in outer})
    emitter, point[column] = Emitter(cores, problem.gather), 0
    load, *masks = picked_by(problem.gather)
    start = cores.indices.value(emitter.offset(load, point))
    return cores.builder.select(emitter.value(masks[0], point), -1, start) if masks else start


def _order(factor: Operand) -> tuple[int, ...]:
    """Its dimensions, from the contiguous one outwards."""
    return (1, 2, 0) if factor.is_transposed else (2, 1, 0)
