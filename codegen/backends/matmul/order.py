"""The order in which clusters of thread blocks take a matmul's tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusecut.codegen.backends.matmul.schedule import CLUSTER, ROWS, Schedule, Tile
from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.tiles.cores import TensorCores
from fusecut.dialects.ir import expr


class Order:
    """Clusters walk down a band of tiles before they move right, so that their operands meet in L2."""

    def __init__(self, cores: TensorCores, schedule: Schedule, block: Val) -> None:
        self.cores, self.builder, self.schedule = cores, cores.builder, schedule
        self.rank, self.cluster = (cores.builder.arith(op, block, CLUSTER) for op in ("remui", "divui"))

    def each_tile(self, first: Val, step: int, visit: Callable[[Tile, Val], None]) -> None:
        """Of this cluster's turns, every `step`-th from `first` on. `visit` also gets the turn."""
        b, clusters = self.builder, self.cores.word(self.schedule.clusters)
        turns = b.arith(
            "divui",
            b.arith("subi", b.arith("addi", self.count(), b.arith("subi", clusters, 1)), self.cluster),
            clusters,
        )

        def take(turn: Val, cursor: list[Val]) -> Sequence[Val]:
            tile, following = self.tile(b.arith("addi", b.arith("muli", turn, clusters), self.cluster), cursor)
            visit(tile, turn)
            return following

        b.loop((first, turns, self.cores.word(step)), self.start(), take)

    def count(self) -> Val:
        return self.cores.word(self.schedule.tiles)

    def start(self) -> list[Val]:
        return []

    def tile(self, number: Val, cursor: list[Val]) -> tuple[Tile, list[Val]]:
        b, word, schedule, problem = self.builder, self.cores.word, self.schedule, self.schedule.problem
        band, (down, across), share = problem.body.tuning.matmul_band, map(word, schedule.grid), word(0)
        batch, number = (b.arith(op, number, word(expr.product(schedule.grid))) for op in ("divui", "remui"))
        if schedule.shares > 1:
            share, batch = (b.arith(op, batch, word(problem.batches)) for op in ("divui", "remui"))
        top, rest = (b.arith(op, number, b.arith("muli", across, band)) for op in ("divui", "remui"))
        top = b.arith("muli", top, band)
        height = b.arith("minui", b.arith("subi", down, top), band)
        row = b.arith("addi", b.arith("muli", b.arith("addi", top, b.arith("remui", rest, height)), CLUSTER), self.rank)
        column, above = b.arith("divui", rest, height), b.arith("muli", b.arith("muli", batch, down), CLUSTER)
        corner = b.arith("muli", row, ROWS), b.arith("muli", column, schedule.width)
        return Tile(batch, *corner, b.arith("addi", above, row), column, share, word(problem.rows)), cursor


class GroupedOrder(Order):
    """Row by row, with each group's tiles starting at its first row. The last group takes any rows that none has.

    A cursor is a group, its first row, its end, and the rows of tiles before it.
    """

    def _end(self, group: Val, start: Val) -> Val:
        b, cores, problem = self.builder, self.cores, self.schedule.problem
        assert problem.ends is not None
        given, rows = (
            cores.memory.read(cores.interface.memory(problem.ends), cores.position(group)),
            cores.word(problem.rows),
        )
        is_last = b.compare("eq", group, cores.word(problem.groups - 1))
        return b.select(is_last, rows, b.arith("minsi", b.arith("maxsi", given, start), rows))

    def _through(self, cursor: Sequence[Val]) -> Val:
        """The rows of tiles up to the group's end."""
        b, (_, start, end, before) = self.builder, cursor
        rows = b.arith("addi", b.arith("subi", end, start), ROWS * CLUSTER - 1)
        return b.arith("addi", before, b.arith("divui", rows, ROWS * CLUSTER))

    def _following(self, cursor: Sequence[Val]) -> list[Val]:
        group = self.builder.arith("addi", cursor[0], 1)
        return [group, cursor[2], self._end(group, cursor[2]), self._through(cursor)]

    def start(self) -> list[Val]:
        zero = self.cores.word(0)
        return [zero, zero, self._end(zero, zero), zero]

    def count(self) -> Val:
        b, word = self.builder, self.cores.word
        bounds = word(1), word(self.schedule.problem.groups), word(1)
        last = b.loop(bounds, self.start(), lambda _, cursor: self._following(cursor))
        return b.arith("muli", self._through(last), word(self.schedule.grid[1]))

    def tile(self, number: Val, cursor: list[Val]) -> tuple[Tile, list[Val]]:
        b, word = self.builder, self.cores.word
        down, across = (b.arith(op, number, word(self.schedule.grid[1])) for op in ("divui", "remui"))
        cursor = b.repeat(cursor, lambda each: b.compare("uge", down, self._through(each)), self._following)
        group, start, end, before = cursor
        own = b.arith("addi", b.arith("muli", b.arith("subi", down, before), CLUSTER), self.rank)
        corner = b.arith("addi", start, b.arith("muli", own, ROWS)), b.arith("muli", across, self.schedule.width)
        return Tile(group, *corner, down, across, word(0), end), cursor


def order_of(cores: TensorCores, schedule: Schedule, block: Val) -> Order:
    return (Order if schedule.problem.ends is None else GroupedOrder)(cores, schedule, block)
