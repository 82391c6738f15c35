"""The main loop. Thread blocks stay for all their tiles: one warp loads the factors, and two teams multiply them.

A ring of stages in shared memory lies between them. Each stage has a barrier that says when it is full, and one that
says when the teams of all the cluster's thread blocks have read it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from fusecut.codegen.backends.matmul.epilogue import Epilogue
from fusecut.codegen.backends.matmul.problem import Operand
from fusecut.codegen.backends.matmul.schedule import BARRIER_BYTES, CLUSTER, ROWS, TEAMS, Schedule, Tile
from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.kernel.cuda_threads import WARP
from fusecut.codegen.tiles.cores import PANEL_BYTES, PANEL_COLUMNS, ROW_BYTES, TILE, TILE_ALIGNMENT, WARPGROUP
from fusecut.codegen.tiles.staging import STAGING_BYTES
from fusecut.codegen.tiles.tma import MAP_BYTES, Tma
from fusecut.dialects.ir import expr

# The terms of the sum in a stage.
DEPTH = PANEL_COLUMNS
# A multiprocessor has 512 for each thread of a warpgroup.
_TEAM_REGISTERS, _LOADER_REGISTERS = 232, 40


class Pipeline:
    cores_type = Tma
    threads = (TEAMS + 1) * WARPGROUP

    def __init__(self, cores: Tma, schedule: Schedule, maps: int) -> None:
        """`maps` is the buffer for the tensor maps of all thread blocks."""
        self.cores, self.builder, self.schedule, self.maps = cores, cores.builder, schedule, maps
        self.pairs, b = schedule.problem.pairs, cores.builder
        self.base = cores.shared_base(schedule.shared_bytes - TILE_ALIGNMENT)
        self.staging = b.arith("addi", self.base, schedule.stages * schedule.stage_bytes)
        self.team = cores.warpgroup()
        self.steps = [expr.ceildiv(left.depth, DEPTH) for left, _ in self.pairs]

    def run(self, block: Val, ends: Callable[[Tile], Epilogue]) -> None:
        b, cores, schedule = self.builder, self.cores, self.schedule
        self.block, self.rank, cluster = block, b.arith("remui", block, CLUSTER), b.arith("divui", block, CLUSTER)
        clusters = cores.word(schedule.clusters)
        turns = b.arith("divui", b.arith("subi", cores.word(schedule.tiles + schedule.clusters - 1), cluster), clusters)

        def each_tile(first: Val, step: int, visit: Callable[[Tile, Val], None]) -> None:
            def take(turn: Val, _: list[Val]) -> None:
                tile = schedule.tile(cores, b.arith("addi", b.arith("muli", turn, clusters), cluster), self.rank)
                visit(tile, b.arith("muli", turn, cores.word(sum(self.steps))))

            b.loop((first, turns, cores.word(step)), [], take)

        def as_team() -> list[Val]:
            cores.set_registers(_TEAM_REGISTERS, more=True)
            if schedule.in_turns:
                b.when(b.compare("eq", self.team, TEAMS - 1), self._pass_turn)
            first, step = (self.team, TEAMS) if schedule.in_turns else (cores.word(0), 1)
            each_tile(first, step, partial(self._take, ends))
            return []

        def as_loader() -> list[Val]:
            cores.set_registers(_LOADER_REGISTERS, more=False)
            b.when(b.compare("eq", cores.number, TEAMS * WARPGROUP), lambda: each_tile(cores.word(0), 1, self._load))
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
        self.cores.make_barriers([pair for n in counts for pair in ((self._full(n), 1), (self._empty(n), readers))])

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
        self.cores.make_maps(self.staging, made)

    def _load(self, tile: Tile, first: Val) -> None:
        b, cores, schedule = self.builder, self.cores, self.schedule

        def copy(pair: int, side: int, count: Val, offset: Val | int, across: Val, depth: Val) -> None:
            factor = self.pairs[pair][side]
            index = (tile.batch if factor.strides[0] != 0 else cores.word(0), across, depth)
            to = b.arith("addi", b.arith("addi", self._stage(count), side * ROWS * ROW_BYTES), offset)
            at = [index[dim] for dim in _order(factor)]
            cores.copy_box(to, self._map(pair, side), at, self._full(count), CLUSTER if side else 1)

        def step(pair: int, first: Val, number: Val, _: list[Val]) -> None:
            (left, right), count = self.pairs[pair], b.arith("addi", first, number)
            depth = b.arith("muli", number, DEPTH)
            cores.wait(self._empty(count), b.arith("addi", self._round(count), 1))
            cores.expect(self._full(count), schedule.stage_bytes)
            for row in range(0, ROWS, TILE if left.is_transposed else ROWS):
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

        for pair, steps in enumerate(self.steps):
            b.loop((cores.word(0), cores.word(steps), cores.word(1)), [], partial(step, pair, first))
            first = b.arith("addi", first, cores.word(steps))

    def _pass_turn(self) -> None:
        self.cores.meet_team(self.builder.arith("subi", TEAMS, self.team), TEAMS * WARPGROUP, waits=False)

    def _release(self, count: Val) -> None:
        member = self.builder.arith("remui", self.cores.number, WARPGROUP)
        self.builder.when(
            self.builder.compare("ult", member, CLUSTER), lambda: self.cores.arrive(self._empty(count), member)
        )

    def _take(self, ends: Callable[[Tile], Epilogue], tile: Tile, first: Val) -> None:
        b, cores, schedule = self.builder, self.cores, self.schedule
        own = 0 if schedule.in_turns else b.arith("muli", self.team, schedule.slabs * PANEL_BYTES)

        def step(pair: int, count: Val, sums: list[Val]) -> list[Val]:
            cores.wait(self._full(count), self._round(count))
            left, right = (b.arith("addi", self._stage(count), offset) for offset in (own, ROWS * ROW_BYTES))
            sums = cores.start_dots(
                sums, schedule.slabs, left, right, [each.is_transposed for each in self.pairs[pair]]
            )
            cores.await_dots(1)
            b.when(b.compare("ne", count, first), lambda: self._release(b.arith("subi", count, 1)))
            return sums

        sums, stop = [value for slab in ends(tile).begin() for value in slab], first
        if schedule.in_turns:
            cores.meet_team(b.arith("addi", self.team, 1), TEAMS * WARPGROUP, waits=True)
        for pair, steps in enumerate(self.steps):
            start, stop = stop, b.arith("addi", stop, cores.word(steps))
            sums = b.loop((start, stop, cores.word(1)), sums, partial(step, pair))
        if schedule.in_turns:
            self._pass_turn()
        sums, count = cores.await_dots(0, sums), schedule.columns // 2
        self._release(b.arith("subi", stop, 1))
        ends(tile).finish([sums[start : start + count] for start in range(0, len(sums), count)])


def _order(factor: Operand) -> tuple[int, ...]:
    """Its dimensions, from the contiguous one outwards."""
    return (1, 2, 0) if factor.is_transposed else (2, 1, 0)
