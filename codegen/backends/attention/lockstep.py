"""A thread block whose threads all copy the next tile of columns, and meet before each step. It runs on any GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from fusecut.codegen.backends.attention.block import Block, Plan, Tile, lowest_bit
from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.kernel.cuda_threads import WARP
from fusecut.codegen.tiles import shared
from fusecut.codegen.tiles.cores import TILE, TILE_ALIGNMENT, WARPGROUP, TensorCores
from fusecut.dialects.attention.problem import Problem
from fusecut.dialects.ir.expr import Size


class Lockstep(Block):
    def __init__(self, problem: Problem, plan: Plan, cores: TensorCores, number: Size) -> None:
        super().__init__(problem, plan, cores, number)
        b, own_bytes = self.builder, plan.bytes_of(problem, plan.own)
        base = cores.shared_base(plan.shared_bytes(problem) - TILE_ALIGNMENT)
        self.own_tiles = b.arith("addi", base, b.arith("muli", self.warpgroup, own_bytes))
        self._stages = b.arith("addi", base, plan.warpgroups * own_bytes)

    def _matrix(self, name: str, head: Size, has_row: Callable[[Val], Val | None]) -> shared.Matrix:
        offset = partial(self.offset, name, self.batch, self.head_in(name, head))
        return shared.Matrix(self.problem.named[name], offset, has_row)

    def _copy_columns(self, tile: Tile) -> None:
        for name in self.plan.streamed:
            matrix = self._matrix(name, tile.head, self.has_column)
            shared.load(self.cores, self.streamed(tile, name), matrix, tile.first, self.plan.threads)
        self.copy_planes(tile, self.cores.number, self.plan.threads)

    def _marks(self, first: Val) -> list[Val]:
        """A bit for each of 32 steps that must be taken, and one for each whose tile is full."""
        b, steps = self.builder, self.word(self.group * self.column_tiles)
        number = b.arith("addi", first, self.lane)
        head, column = self.place(b.arith("minsi", number, b.arith("subi", steps, 1)))
        marks = [self.mark(warpgroup, head, column) for warpgroup in range(self.plan.warpgroups)]
        highest, lowest = (b.arith(op, marks[0], marks[-1]) for op in ("maxui", "minui"))
        conditions = b.both(b.compare("slt", number, steps), self.is_needed(highest)), self.is_full(lowest, column)
        return [self.cores.ballot(condition) for condition in conditions if condition]

    def _seek(self, first: Val, left: Val, full: Val) -> list[Val]:
        """Reads on in the marks until a step is `left`, or none can be."""
        b, steps = self.builder, self.word(self.group * self.column_tiles)

        def goes_on(cursor: list[Val]) -> Val:
            has_more = b.compare("slt", b.arith("addi", cursor[0], WARP), steps)
            return b.arith("andi", b.compare("eq", cursor[1], 0), has_more)

        def read(cursor: list[Val]) -> list[Val]:
            following = b.arith("addi", cursor[0], WARP)
            return [following, *self._marks(following)]

        return b.repeat([first, left, full], goes_on, read)

    def _tile_at(self, cursor: Sequence[Val], stage: Val) -> Tile:
        b, (first, left, full) = self.builder, cursor
        head, column = self.place(b.arith("addi", first, bit := lowest_bit(b, left)))
        is_full = b.compare("ne", b.arith("andi", b.arith("shrui", full, bit), 1), 0)
        return Tile(head, b.arith("muli", column, TILE), is_full, b.arith("addi", self._stages, stage))

    def first(self) -> list[Val]:
        """A cursor is the first of 32 steps, and the bits of those that are left and of those that are full."""
        return self._seek(self.word(-WARP), self.word(0), self.word(0))

    def following(self, cursor: Sequence[Val]) -> list[Val]:
        b, (first, left, full) = self.builder, cursor
        return self._seek(first, b.arith("andi", left, b.arith("subi", left, 1)), full)

    def is_a_step(self, cursor: Sequence[Val]) -> Val:
        return self.builder.compare("ne", cursor[1], 0)

    def stream(self, carried: Sequence[Val], step: Callable[[Tile, list[Val]], Sequence[Val]]) -> list[Val]:
        for name in self.plan.own:
            matrix = self._matrix(name, self.head * self.group, self.has_row)
            shared.load(self.cores, self.own(name), matrix, self.first_row, WARPGROUP)
        return shared.stream(
            self.cores,
            self,
            self.plan.stage_bytes(self.problem),
            lambda cursor, stage: self._copy_columns(self._tile_at(cursor, stage)),
            lambda cursor, stage, values: step(self._tile_at(cursor, stage), values),
            carried,
        )
